"""Keep RoPE that depends on the sequence's length from depending on the other examples in a pass.

transformers chooses the frequencies of LongRoPE and dynamic NTK scaling once, for the largest position in the
batch. One long example would thus change the rotation of all the rest.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def rotate_examples_apart(causal_lm: Any) -> None:
    """Give each example the rotation that it would get alone."""
    for module in causal_lm.modules():
        if limit := _unscaled_length(module):
            module.register_forward_hook(partial(_by_example, limit), with_kwargs=True)


def fixed_rope_length(causal_lm: Any) -> int | None:
    """The length up to which all of a model's frequencies are fixed; None if they always are."""
    return min(filter(None, map(_unscaled_length, causal_lm.modules())), default=None)


def _unscaled_length(module: Any) -> int | None:
    """The length up to which a rotary embedding's frequencies are fixed; None if they always are."""
    kinds = getattr(module, "rope_type", None)
    if not isinstance(kinds, str | dict) or not hasattr(module, "original_max_seq_len"):
        return None
    limits = []
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        parameters = module.config.rope_parameters
        if kind == "longrope":
            limits.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
        elif "dynamic" in kind:
            limits.append(module.original_max_seq_len)
    return min(limits, default=None)


def _by_example(
    limit: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], stock: Any
) -> Any:
    named = "position_ids" in kwargs
    positions = kwargs["position_ids"] if named else args[1]
    rows, length = positions.shape[-2:]
    if length < limit:  # No example can be long, so there is no need to wait for the GPU.
        return stock

    def call(ids: Tensor) -> Any:
        if named:
            return module.forward(*args, **{**kwargs, "position_ids": ids})
        return module.forward(args[0], ids, *args[2:], **kwargs)

    def alone(ids: Tensor) -> tuple[Tensor, ...]:
        call(
            torch.zeros_like(ids[..., :1])
        )  # Dynamic scaling remembers a long sequence until it sees a short one.
        tables = call(ids)
        return (tables,) if isinstance(tables, Tensor) else tables

    tables = alone(positions.clamp(max=limit - 1))
    for row, ids in enumerate(positions.reshape(-1, rows, length)[0].cpu()):
        starts = (ids.diff() != 1).nonzero()[:, 0] + 1
        for start, end in pairwise([0, *starts.tolist(), length]):
            if ids[end - 1] >= limit:
                own = alone(positions[..., row : row + 1, start:end])
                for table, part in zip(tables, own, strict=True):
                    table[row : row + 1, start:end] = part
    return tables[0] if isinstance(stock, Tensor) else tables
