"""What each row keeps of its earlier tokens. places.py draws the layout.

The model knows nothing of the cache. It runs as in training, and its attention and mixers ask the segments' `past`
first. Each call is known by its number within the pass, so one trial pass shows all that a row must keep.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loftshard.decode.attention import CachedAttention
from loftshard.decode.mixers import MIXERS
from loftshard.decode.places import BLOCK, UNIT_BYTES, Places
from loftshard.kernels.launch import ceil_div
from loftshard.model.attention import Past, Segments

_WIDEST_HEAD = 512
_ALIGNMENT_UNITS = 16


def _units(size_bytes: int) -> int:
    return ceil_div(size_bytes, UNIT_BYTES * _ALIGNMENT_UNITS) * _ALIGNMENT_UNITS


def _kind(*values: Any) -> str:
    """Calls of one kind share their compiled kernels."""
    return repr([(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in values])


class _Trial:
    """Notes each call. Attention is left to the model, whose kernel a prefill needs anyway."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.state_units = self.block_units = 0
        # Each call's kind, whether it keeps blocks, its start within the states or a block, and its dtype.
        self.calls: list[tuple[str, bool, int, torch.dtype]] = []
        self.kernels: dict[str, Any] = {}
        self.attentions: dict[str, Callable[[int], CachedAttention]] = {}
        self._dtype = dtype

    def attend(
        self,
        segments: Segments,
        qkv: Sequence[Tensor],
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> None:
        (key_heads, width), v_width = qkv[1].shape[1:], qkv[2].shape[2]
        if max(width, v_width) > _WIDEST_HEAD:
            raise NotImplementedError(f"its heads are wider than {_WIDEST_HEAD}")
        kind = _kind(*qkv, scale, softcap, sinks)
        self.attentions[kind] = partial(CachedAttention, qkv, scale, softcap, sinks is not None)
        self.calls.append((kind, True, self.block_units, self._dtype))
        self.block_units += _units(key_heads * BLOCK * (width + v_width) * self._dtype.itemsize)

    def mix(self, segments: Segments, name: str, arguments: Mapping[str, Any]) -> Tensor:
        if name not in MIXERS:
            raise NotImplementedError(f"there is no decoding kernel for its {name}")
        kind = _kind(name, *arguments, *arguments.values())
        kernel = self.kernels.setdefault(kind, MIXERS[name](arguments))
        self.calls.append((kind, False, self.state_units, kernel.dtype))
        self.state_units += _units(kernel.elements * kernel.dtype.itemsize)
        return torch.zeros_like(arguments.get("value", arguments.get("hidden_states")))


class Cache:
    """Makes the rows' buffers, and the `Past` that gives a pass the use of them."""

    def __init__(self, try_out: Callable[[Past], object], device: torch.device, dtype: torch.dtype) -> None:
        """`try_out` runs the model. A model that keeps what we have no kernel for raises `NotImplementedError`."""
        try_out(trial := _Trial(dtype))
        self._state_units, self._block_units, self._device = trial.state_units, trial.block_units, device
        kernels = trial.kernels | {kind: make(trial.block_units) for kind, make in trial.attentions.items()}
        self._anchor = self.allocate(1).zero_()  # It is also the buffer of every idle row.
        self._calls = [
            (kernels[kind], self._anchor.view(dtype), start + in_blocks * trial.state_units)
            for kind, in_blocks, start, dtype in trial.calls
        ]

    def size_bytes(self, tokens: int) -> int:
        return (self._state_units + ceil_div(tokens, BLOCK) * self._block_units) * UNIT_BYTES

    def allocate(self, tokens: int) -> Tensor:
        """A row's buffer."""
        return torch.empty(self.size_bytes(tokens), dtype=torch.uint8, device=self._device)

    def copy(self, source: Tensor, target: Tensor, tokens: int) -> None:
        """From the buffer of a row that has so many tokens."""
        target[: self.size_bytes(tokens)] = source[: self.size_bytes(tokens)]

    def distance(self, buffer: Tensor) -> int:
        return (buffer.data_ptr() - self._anchor.data_ptr()) // UNIT_BYTES

    def past(self, rows: Tensor, positions: Tensor, stepping: bool) -> Past:
        """For one pass: of whole prompts, or a step of one token in each row. `rows` has each token's `distance`."""
        return _Pass(list(self._calls), rows, positions, stepping)


@dataclass
class _Pass:
    calls: list[tuple[Any, Tensor, int]] = field(repr=False)  # those that are still to come
    rows: Tensor
    positions: Tensor
    stepping: bool

    def attend(
        self,
        segments: Segments,
        qkv: Sequence[Tensor],
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor | None:
        kernel, places = self._next()
        kernel.store(places, *qkv[1:])
        return kernel.attend(places, qkv[0], segments.window, sinks) if self.stepping else None

    def mix(self, segments: Segments, name: str, arguments: Mapping[str, Any]) -> Tensor:
        kernel, places = self._next()
        return kernel(places, arguments, segments.cu_seqlens, self.stepping)

    def _next(self) -> tuple[Any, Places]:
        kernel, anchor, start = self.calls.pop(0)
        return kernel, Places(anchor, self.rows, self.positions, start)
