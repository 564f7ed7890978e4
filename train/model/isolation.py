"""Find out, by trying, whether a model keeps packed examples apart."""

from collections.abc import Callable

import torch
from torch import Tensor

from train.data.batch import MicroBatch

_LONG, _SHORT = 24, 8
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
    states = final_states(batch)
    packed, alone = states.float().chunk(2)
    change = float((packed - alone).norm() / alone.norm())
    if change > _TOLERANCE[states.dtype]:
        return f"an example's hidden states change by {change:.1%} when another comes before it"
    return None
