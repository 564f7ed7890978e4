"""The grouped GEMMs on a GPU: which kernel and which tile config serve which number of pairs.

Every kernel that any number of pairs could need is compiled up front, so none is compiled in mid-run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import view_matrix
from loftshard.kernels.dispatch import is_hopper
from loftshard.kernels.launch import Launch, ceil_div, compiling_together
from loftshard.kernels.limits import LARGEST_DEQUANTIZED_BYTES
from loftshard.kernels.linear.dequantize import MOST_ROWS, Dequantize
from loftshard.kernels.linear.operands import gathered, scaled
from loftshard.kernels.linear.unpack import matrix_arguments
from loftshard.kernels.moe.grouped_gemm import (
    BAND,
    dense_grouped_gemm,
    grouped_weight_gradient,
    lowbit_grouped_gemm,
)
from loftshard.kernels.moe.routing import Addend, Routing


@dataclass(frozen=True)
class GroupedTileConfig:
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


# The most pairs per expert, on average, that each tile config of the low-bit kernel serves, forward and backward.
# Chosen on an H100, on 128 experts of 1536 × 2048. At 256 pairs each, forward takes 650 µs this way, and
# 820 µs to dequantize and then call `torch._grouped_mm`. At 512 pairs, forward ties, and backward loses by a quarter.
LOWBIT_TILES = (
    (24, GroupedTileConfig(32, 64, 128, 4, 3), GroupedTileConfig(32, 128, 64, 4, 3)),
    (384, GroupedTileConfig(128, 128, 64, 4, 3), GroupedTileConfig(128, 128, 64, 4, 3)),
)
# Above the last of them the stack is dequantized first, unless it is too large.
DENSE_TILES = GroupedTileConfig(128, 128, 64, 4, 3)
HOPPER_DENSE_TILES = GroupedTileConfig(128, 256, 64, 8, 4)  # a tenth quicker, in 192 KiB of shared memory
NARROW_TILES = GroupedTileConfig(64, 64, 128, 4, 3)  # for a GEMM that is as wide as LoRA's rank


def _side(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), 16), most)


class GroupedGemm:
    """x Wᵀ + xa factorᵀ at one tile config. W is the low-bit `spec` if one is given, and else a plain tensor."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        transposed: bool,
        lora_rank: int,
        tiles: GroupedTileConfig,
        lowbit: tuple[MatrixSpec, torch.device] | None = None,
        spreads: bool = False,
    ) -> None:
        self._experts, self._width, depth = shape
        self._tiles = tiles
        reading: dict[str, Any] = {"SPREADS": spreads}
        if lowbit:
            reading = {**matrix_arguments(*lowbit), "rows": lowbit[0].rows, "WARPS": tiles.warps}
        self._launch = Launch(
            lowbit_grouped_gemm if lowbit else dense_grouped_gemm,
            **reading,
            EXPERTS=self._experts,
            SLOTS=triton.next_power_of_2(self._experts),
            WIDTH=self._width,
            DEPTH=depth,
            TRANSPOSED=transposed,
            LORA_RANK=lora_rank,
            RANK_STEP=_side(lora_rank, 64),
            TOKENS=tiles.tokens,
            OUTPUTS=tiles.outputs,
            STEP=tiles.depth,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )

    def compile(self, dtype: torch.dtype) -> object:
        return self._launch.compile(dtype, torch.bfloat16, dtype, dtype, torch.int32, torch.int32, dtype, 0)

    def __call__(
        self, x: Tensor, weights: Tensor, routing: Routing, addend: Addend | None, by_token: bool
    ) -> Tensor:
        pairs = routing.pairs
        y = x.new_empty((pairs, self._width))
        # Each expert that has pairs may leave one tile part empty.
        tiles = pairs // self._tiles.tokens + min(self._experts, pairs)
        programs = ceil_div(tiles, BAND.value) * BAND.value * ceil_div(self._width, self._tiles.outputs)
        self._launch(
            (programs, 1, 1),
            x,
            weights,
            *(addend or (y, y)),
            routing.bounds,
            routing.tokens,
            y,
            int(by_token),
        )
        return y


class GroupedWeightGradient:
    def __init__(self, experts: int, height: int, width: int, by_token: tuple[bool, bool]) -> None:
        rows, columns = _side(height, 128), _side(width, 128)
        self._shape = (experts, height, width)
        self._grid = (ceil_div(width, columns), ceil_div(height, rows), experts)
        self._launch = Launch(
            grouped_weight_gradient,
            LEFT_BY_TOKEN=by_token[0],
            RIGHT_BY_TOKEN=by_token[1],
            HEIGHT=height,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            TOKENS=64,
            num_stages=3,
        )

    def compile(self, dtype: torch.dtype) -> object:
        return self._launch.compile(dtype, dtype, torch.int32, torch.int32, dtype)

    def __call__(self, left: Tensor, right: Tensor, routing: Routing, out: Tensor | None) -> Tensor:
        out = left.new_empty(self._shape) if out is None else out
        self._launch(self._grid, left, right, routing.bounds, routing.tokens, out)
        return out


class GroupedGemms:
    """`ExpertGemms` for one stack of experts. An operand that is `by_token` has a row for each token."""

    def __init__(self, spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> None:
        assert spec.experts is not None
        self.spec, self._experts, self._device, self._dtype = spec, spec.experts, device, dtype
        self._dense, self._lowbit = cache(self._make_dense), cache(self._make_lowbit)
        self._outer = cache(partial(GroupedWeightGradient, self._experts))
        fits = spec.quantized and spec.weight_count * dtype.itemsize <= LARGEST_DEQUANTIZED_BYTES
        self._dequantize = Dequantize(spec, device) if fits and spec.stacked_rows <= MOST_ROWS else None
        with compiling_together():
            for kernel in self._usual_kernels():
                kernel.compile(dtype)

    def multiply(
        self,
        x: Tensor,
        weights: Tensor,
        routing: Routing,
        addend: Addend | None = None,
        by_token: bool = False,
    ) -> Tensor:
        transposed = not weights.is_contiguous()
        assert not transposed or weights.mT.is_contiguous()
        kernel = self._dense(*weights.shape[1:], transposed, self.spec.lora_rank if addend else 0)
        return kernel(x, weights, routing, addend, by_token)

    def multiply_packed(
        self,
        x: Tensor,
        packed: Tensor,
        backward: bool,
        routing: Routing,
        addend: Addend | None,
        by_token: bool = False,
    ) -> Tensor:
        spec = self.spec
        tier = sum(routing.pairs > most * self._experts for most, *_ in LOWBIT_TILES)
        if not spec.quantized:
            weights = view_matrix(packed, spec).codes.view(torch.bfloat16).view(spec.shape)
        elif self._dequantize and tier == len(LOWBIT_TILES):
            weights = self._dequantize(packed, self._dtype).view(spec.shape)
        else:
            kernel = self._lowbit(min(tier, len(LOWBIT_TILES) - 1), backward, spec.lora_rank if addend else 0)
            return kernel(x, packed, routing, addend, by_token)
        return self.multiply(x, weights.mT if backward else weights, routing, addend, by_token)

    def project(
        self,
        x: Tensor,
        packed: Tensor,
        factors: Sequence[Any],
        routing: Routing,
        backward: bool,
        by_token: bool,
    ) -> tuple[Tensor, Any]:
        """x (Q + sBA)ᵀ and s x Aᵀ; or, for `backward`, x (Q + sBA) and s x B. Both have a row for each pair."""
        (a, b), shrunk, addend = factors, None, None
        if a is not None:
            x, shrunk, by_token = self._shrink(x, b.mT if backward else a, routing, by_token)
            addend = scaled(shrunk, self.spec), a.mT if backward else b
        return self.multiply_packed(
            x, gathered(packed, self.spec), backward, routing, addend, by_token
        ), shrunk

    def _shrink(
        self, x: Tensor, factor: Tensor, routing: Routing, by_token: bool
    ) -> tuple[Tensor, Tensor, bool]:
        """x as the low-bit GEMM is to get it, x factorᵀ, and whether that x is by token."""
        return x, self.multiply(x, factor, routing, None, by_token), by_token

    def outer(
        self,
        left: Tensor,
        right: Tensor,
        routing: Routing,
        by_token: tuple[bool, bool] = (False, False),
        out: Tensor | None = None,
    ) -> Tensor:
        return self._outer(left.shape[1], right.shape[1], by_token)(left, right, routing, out)

    def _make_dense(
        self, width: int, depth: int, transposed: bool, lora_rank: int, spreads: bool = False
    ) -> GroupedGemm:
        wide = HOPPER_DENSE_TILES if is_hopper(self._device) and min(width, depth) > 256 else DENSE_TILES
        tiles = NARROW_TILES if width <= NARROW_TILES.outputs else wide
        tiles = replace(tiles, outputs=_side(width, tiles.outputs), depth=_side(depth, tiles.depth))
        return GroupedGemm((self._experts, width, depth), transposed, lora_rank, tiles, spreads=spreads)

    def _make_lowbit(self, tier: int, backward: bool, lora_rank: int) -> GroupedGemm:
        spec = self.spec
        width, depth = (spec.columns, spec.rows) if backward else (spec.rows, spec.columns)
        tiles: Any = LOWBIT_TILES[tier][1 + backward]
        return GroupedGemm((self._experts, width, depth), backward, lora_rank, tiles, (spec, self._device))

    def _usual_kernels(self) -> list[Any]:
        """The first step compiles the rest, which are the same for any number of pairs."""
        rows, columns, lora_rank = self.spec.rows, self.spec.columns, self.spec.lora_rank
        shrinks = [(lora_rank, columns, False, 0), (lora_rank, rows, True, 0)] if lora_rank else []
        return self._packed_kernels() + [self._dense(*each) for each in shrinks]

    def _packed_kernels(self) -> list[Any]:
        rows, columns, lora_rank = self.spec.rows, self.spec.columns, self.spec.lora_rank
        kernels: list[Any] = [self._dequantize] if self._dequantize else []
        if self._dequantize or not self.spec.quantized:
            kernels += [
                self._dense(rows, columns, False, lora_rank),
                self._dense(columns, rows, True, lora_rank),
            ]
        if self.spec.quantized:
            tiers = range(len(LOWBIT_TILES))
            kernels += [
                self._lowbit(tier, backward, lora_rank) for tier in tiers for backward in (False, True)
            ]
        return kernels
