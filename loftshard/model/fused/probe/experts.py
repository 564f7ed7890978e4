"""Recognize an MoE block that is a softmax top-k router and a stack of gated experts, and nothing else."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from loftshard.format.layout import BLOCK_SIZE
from loftshard.hf.dry_run import replaced_forward
from loftshard.kernels.dispatch import tensor_cores_take
from loftshard.model.fused.probe.stubs import (
    Mismatch,
    close,
    draw,
    draw_tokens,
    first,
    replaced_tensor,
    require,
)
from loftshard.model.fused.recipe import ExpertsRecipe
from loftshard.model.layer import QuantizedLayer

# A router that limits its choice to some groups of experts often agrees with a plain one on a few tokens.
_DRAWS = 64


def probe_experts(
    layer: QuantizedLayer, path: str, run: Callable[[Tensor], Any], width: int
) -> ExpertsRecipe:
    """`run` calls the module at `path` as the layer does."""
    from loftshard.kernels.moe.router import MOST_EXPERTS

    prefix, options = f"{layer.spec.name}.", layer.options
    specs = [spec for spec in layer.spec.matrices if spec.name.startswith(f"{prefix}{path}.")]
    require(len(specs) <= 2 and all(spec.experts for spec in specs), "it has matrices besides its experts")
    require(not options.lora_dropout, "its experts have LoRA dropout")
    require(tensor_cores_take(options.dtype, options.device), "the grouped GEMMs need bf16")
    require(all(s.block_size == BLOCK_SIZE for s in specs), f"the grouped GEMMs need blocks of {BLOCK_SIZE}")
    stack_path = specs[0].name.removeprefix(prefix).rpartition(".")[0]
    stack: Any = layer.module.get_submodule(stack_path)
    require(stack.forward.gate, "its experts' activation is not a gate that the kernels know")
    gate_up, down = stack.forward.stacks

    state = layer.module.get_submodule(path).state_dict(prefix=f"{path}.", keep_vars=True)
    others = {name: tensor for name, tensor in state.items() if not name.startswith(f"{stack_path}.")}
    by_shape = {tuple(t.shape): name for name, t in others.items() if isinstance(t, torch.nn.Parameter)}
    count = down.shape[0]
    weight, bias = by_shape.get((count, width), ""), by_shape.get((count,))
    require(weight and others.keys() <= {weight, bias}, "its router is more than one linear layer")
    require(count <= MOST_EXPERTS, f"it has more than {MOST_EXPERTS} experts")

    x, update, seen = torch.cat([draw_tokens(width) for _ in range(_DRAWS)], 1), [], []

    def stub(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        seen.append((hidden_states.clone(), top_k_index, top_k_weights))
        update.append(draw(*hidden_states.shape))
        return update[0].clone()

    with ExitStack() as stubs:
        stubs.enter_context(replaced_forward(stack, stub))
        logits = (
            x[0]
            @ stubs.enter_context(replaced_tensor(layer.module, weight, draw(count, width) / width**0.5)).T
        )
        if bias:
            logits += stubs.enter_context(replaced_tensor(layer.module, bias, draw(count)))
        output = first(run(x.clone()))
    require(len(seen) == 1 and close(seen[0][0][None], x), "its experts do not read its input")
    require(close(output.view(x.shape), update[0][None]), "it changes its experts' output")

    _, chosen, weights = seen[0]
    found, best = (
        torch.zeros_like(logits).scatter_add(1, chosen.long(), weights),
        logits.topk(chosen.shape[1]),
    )
    biases = [
        f"{stack_path}.{name}_bias" if stack.has_bias else None for name in ("gate_up_proj", "down_proj")
    ]
    for normalized in (True, False):
        expected = best.values.softmax(1) if normalized else logits.softmax(1).gather(1, best.indices)
        expected = torch.zeros_like(logits).scatter(1, best.indices, expected)
        # Rounding may break a near tie the other way.
        if ((found - expected).norm(dim=1) > 1e-4 * expected.norm(dim=1)).sum() <= _DRAWS // 16:
            details = chosen.shape[1], normalized, gate_up, stack.forward.gate, down, (bias, *biases)
            return ExpertsRecipe(weight, *details)
    raise Mismatch("its router is not a softmax's top k")
