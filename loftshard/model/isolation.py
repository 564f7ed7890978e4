"""Find out, by trying, whether a model keeps packed examples apart, and the branches of a prefix tree."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from loftshard.data.batch import MicroBatch
from loftshard.data.prefix_tree import PrefixTree
from loftshard.hf.dry_run import TOKENS, dry_run
from loftshard.hf.layer.mixers import find_mixers
from loftshard.model.attention import Segments, segmented

_LONG, _SHORT, _NODE = 24, 8, 16
# Rounding moves the states by a few units in the last place. A leak moves them by tenths.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def probe_isolation(final_states: Callable[[MicroBatch], Tensor], vocab_size: int) -> str | None:
    """Why sequence packing is unsafe; None if an example has the same states after another as at a row's start."""
    tokens = torch.randint(vocab_size, (_LONG + _SHORT,), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(_LONG), torch.arange(_SHORT)])
    width = _LONG + _SHORT
    watched = torch.arange(_LONG, width + _SHORT)  # the end of the first row and the start of the second
    batch = MicroBatch(
        input_ids=torch.stack([tokens, tokens.roll(_SHORT)]),
        position_ids=torch.stack([positions, positions.roll(_SHORT)]),
        cu_seqlens=torch.tensor([0, _LONG, width, width + _SHORT, 2 * width], dtype=torch.int32),
        label_positions=watched,
        targets=torch.zeros_like(watched),
    )
    change = _change(final_states(batch))
    return change and f"an example's hidden states change by {change} when another comes before it"


def probe_sharing(final_states: Callable[[MicroBatch], Tensor], vocab_size: int) -> str | None:
    """Why prefixes cannot be shared; None if a branch has the same states after another as right after its prefix.

    There are two trees of the same nodes, each 64 tokens long, so that the kernels round nearly alike in both.
    """
    nodes = np.random.RandomState(0).randint(vocab_size, size=(4, _NODE))
    tree = PrefixTree(np.arange(9) * _NODE, np.array([-1, 0, 0, 0, -1, 4, 4, 4]))
    watched = torch.cat([torch.arange(_SHORT) + node * _NODE for node in (1, 6)])
    batch = MicroBatch(
        input_ids=torch.from_numpy(nodes[[0, 1, 2, 3, 0, 2, 1, 3]]).view(1, -1),
        position_ids=torch.from_numpy(tree.depths)[None],
        cu_seqlens=torch.from_numpy(tree.bounds).int(),
        label_positions=watched,
        targets=torch.zeros_like(watched),
        tree=tree,
    )
    change = _change(final_states(batch))
    return change and f"this model's hidden states change by {change} when another branch comes before them"


def _change(states: Tensor) -> str | None:
    """Between the two halves, if it is more than rounding."""
    first, second = states.float().chunk(2)
    change = float((first - second).norm() / second.norm())
    return f"{change:.1%}" if change > _TOLERANCE[states.dtype] else None


def probe_mixers(meta_model: nn.Module) -> str | None:
    """Why sequence packing is unsafe; None if each mixer gives an example the same bits, whatever comes before it.

    A state that has nearly decayed would pass `probe_isolation`. This needs no weights.
    """
    mixers = {type(mixer): mixer for mixer in find_mixers(meta_model)}.values()
    if not mixers:
        return None
    half, leaking = TOKENS // 2, []

    def compare(mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        others = {name: value for name, value in kwargs.items() if name != "hidden_states"}
        hidden = args[0] if args else kwargs["hidden_states"]
        changed = torch.cat([1 - 4 * hidden[:, :half], hidden[:, half:]], dim=1)
        outputs = [mixer.forward(states.clone(), *args[1:], **others) for states in (hidden, changed)]
        first, second = (output if isinstance(output, Tensor) else output[0] for output in outputs)
        if not torch.equal(first[:, half:], second[:, half:]):
            leaking.append(type(mixer).__name__)

    segments = Segments.of(
        torch.tensor([0, half, TOKENS], dtype=torch.int32, device="cpu"), torch.device("cpu")
    )
    with segmented(segments), ExitStack() as hooks:
        for mixer in mixers:
            hooks.enter_context(mixer.register_forward_pre_hook(compare, with_kwargs=True))
        failure = dry_run(meta_model).failure
    if failure:
        return f"a dry run of its convolutions and recurrences raised {failure}"
    return f"its {leaking[0]} carries state from one example into the next" if leaking else None
