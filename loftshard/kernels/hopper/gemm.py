"""Launch gemm.cu for one stored matrix, or one stack of experts."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.hopper import driver
from loftshard.kernels.hopper.config import INTEGERS, OUTPUTS, TileConfig, Variant
from loftshard.kernels.hopper.kernel import ARGUMENTS, MatrixKernel, aligned
from loftshard.kernels.hopper.plan import Plan, best_plan
from loftshard.kernels.launch import ceil_div, current_stream
from loftshard.kernels.linear.operands import Expansion
from loftshard.kernels.split_k import scratch_on


class _Gemm(MatrixKernel):
    """One direction of the matrices that `spec` joins, whose heights are `part_rows`. Every tensor is contiguous."""

    def __init__(
        self,
        spec: MatrixSpec,
        part_rows: Sequence[int],
        device: torch.device,
        tiles: TileConfig,
        backward: bool,
        bits: int,
    ) -> None:
        lora_mmas = max(min(ceil_div(spec.lora_rank, 16), 4), 1)
        int8_scales, grouped = spec.scale_format == "int8", spec.experts is not None
        super().__init__(spec, device, Variant(tiles, bits, int8_scales, backward, lora_mmas, grouped))
        self._tiles, self._lora_depth = tiles, len(part_rows) * spec.lora_rank
        self._parts = [*accumulate(part_rows), spec.rows][:2]

    def _launch(
        self,
        x: Tensor,
        weights: Sequence[bytes | int],
        expansion: Expansion | None,
        bounds: int,
        plan: Plan | None,
        scales: tuple[int, int] = (0, 0),
    ) -> Tensor:
        """`weights` are the arguments from `codes` to `table`, and `scales` those of integers."""
        tiles, tokens, item = self._tiles, x.shape[0], x.element_size()
        x, y = aligned(x), x.new_empty((tokens, self._width), dtype=torch.bfloat16)
        if not tokens:
            return y
        if bounds:
            plan = Plan(self._multiprocessors // tiles.cluster, tiles.sizes[-1])
        elif plan is None:
            plan = best_plan(tiles, tokens, self._width, self._depth * item // 2, self._multiprocessors)
        partials, counters = scratch_on(self._device, plan.sharers * tiles.outputs * plan.tile_tokens)
        shrunk_map, factor, ranks = b"", 0, (0, 0)
        if expansion:
            shrunk_map = _rows_map(expansion[0].data_ptr(), 2, tokens, self._lora_depth, tiles.box)
            factor, ranks = expansion[1].data_ptr(), (self._spec.lora_rank, self._lora_depth)
        argument = ARGUMENTS.pack(
            _rows_map(x.data_ptr(), item, tokens, self._depth, tiles.box),
            _rows_map(y.data_ptr(), 2, tokens, self._width, tiles.box),
            shrunk_map, *weights, factor, bounds, y.data_ptr(), partials.data_ptr(), counters.data_ptr(),
            *scales, 0, *self._sizes, *ranks, *self._parts, tokens, ceil_div(tokens, plan.tile_tokens), *plan[1:],
        )  # fmt: skip
        self._kernel.launch(plan.workers * tiles.cluster, current_stream(self._device), argument)
        return y


class IntegerGemm(_Gemm):
    """`Int8Gemm`'s product."""

    def __init__(
        self, spec: MatrixSpec, part_rows: Sequence[int], device: torch.device, backward: bool
    ) -> None:
        super().__init__(spec, part_rows, device, INTEGERS, backward, 8)

    def __call__(
        self,
        x: Tensor,
        token_scales: Tensor,
        weights: Tensor,
        output_scales: Tensor,
        expansion: Expansion | None,
        plan: Plan | None = None,
    ) -> Tensor:
        self._kernel.enter_context()
        rows = _rows_map(weights.data_ptr(), 1, self._width, self._depth, OUTPUTS)
        scales = token_scales.data_ptr(), output_scales.data_ptr()
        return self._launch(x, (rows, b"", 0, 0, 0), expansion, 0, plan, scales)


class FusedGemm(_Gemm):
    """x Qᵀ + xa Bᵀ, or x Q + dyb A for `backward`, in bf16."""

    def __init__(
        self,
        spec: MatrixSpec,
        part_rows: Sequence[int],
        device: torch.device,
        tiles: TileConfig,
        backward: bool,
    ) -> None:
        super().__init__(spec, part_rows, device, tiles, backward, spec.bits)

    def __call__(
        self,
        x: Tensor,
        packed: Tensor,
        expansion: Expansion | None = None,
        bounds: Tensor | None = None,
        plan: Plan | None = None,
    ) -> Tensor:
        """Expert e has the rows of x from bounds[e] up to bounds[e + 1]."""
        self._kernel.enter_context()
        packed = aligned(packed)
        weights = self._weights_at(packed.data_ptr())
        return self._launch(x, weights, expansion, 0 if bounds is None else bounds.data_ptr(), plan)


@lru_cache(maxsize=2**14)
def _rows_map(address: int, item_bytes: int, rows: int, width: int, box_rows: int) -> bytes:
    """The allocator's addresses recur from layer to layer."""
    return driver.tensor_map(
        address, item_bytes, (rows, width), item_bytes * width, (box_rows, 128 // item_bytes)
    )
