"""Launch gemm.cu for one stored matrix, or one stack of experts."""

import struct
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from loftshard.format.codebook import Codebook
from loftshard.format.layout import MatrixSpec
from loftshard.kernels.hopper import driver
from loftshard.kernels.hopper.config import INTEGERS, OUTPUTS, STAGE_DEPTH, THREADS, TileConfig, Variant
from loftshard.kernels.hopper.nvrtc import cached_cubin
from loftshard.kernels.hopper.plan import Plan, best_plan
from loftshard.kernels.launch import ceil_div, current_stream, multiprocessors
from loftshard.kernels.linear.operands import Expansion
from loftshard.kernels.split_k import scratch_on

_ARGUMENTS = struct.Struct("128s" * 5 + "8Q13i12x")  # `Arguments`, in layout.cuh
_COMPILERS = ThreadPoolExecutor(max_workers=8)


class _Gemm:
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
        self._spec, self._device, self._tiles = spec, device, tiles
        self._width, self._depth = (spec.columns, spec.rows) if backward else (spec.rows, spec.columns)
        self._lora_depth = len(part_rows) * spec.lora_rank
        lora_mmas = max(min(ceil_div(spec.lora_rank, 16), 4), 1)
        int8_scales, grouped = spec.scale_format == "int8", spec.experts is not None
        self._variant = Variant(tiles, bits, int8_scales, backward, lora_mmas, grouped)
        self._sizes = (spec.rows, spec.columns, spec.blocks_per_row, spec.experts or 1)
        self._parts = [*accumulate(part_rows), spec.rows][:2]
        self._multiprocessors = multiprocessors(device)
        start_compiling(self._variant)

    @cached_property
    def _kernel(self) -> driver.Kernel:
        return load_kernel(self._variant, self._device)

    def _launch(
        self,
        x: Tensor,
        weights: Sequence[bytes | int],
        expansion: Expansion | None,
        bounds: int,
        plan: Plan | None,
    ) -> Tensor:
        """`weights` are the arguments from `codes` to `table`."""
        tiles, tokens, item = self._tiles, x.shape[0], x.element_size()
        x, y = _aligned(x), x.new_empty((tokens, self._width), dtype=torch.bfloat16)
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
        argument = _ARGUMENTS.pack(
            _rows_map(x.data_ptr(), item, tokens, self._depth, tiles.box),
            _rows_map(y.data_ptr(), 2, tokens, self._width, tiles.box),
            shrunk_map, *weights, factor, bounds, y.data_ptr(), partials.data_ptr(), counters.data_ptr(),
            *self._sizes, *ranks, *self._parts, tokens, ceil_div(tokens, plan.tile_tokens), *plan[1:],
        )  # fmt: skip
        self._kernel.launch(plan.workers * tiles.cluster, current_stream(self._device), argument)
        return y


class IntegerGemm(_Gemm):
    """`Int8Gemm`'s product."""

    def __init__(
        self, spec: MatrixSpec, part_rows: Sequence[int], device: torch.device, backward: bool
    ) -> None:
        super().__init__(spec, part_rows, device, INTEGERS, backward, 8)

    def compile(self) -> None:
        """It is under way."""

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
        return self._launch(
            x, (rows, b"", token_scales.data_ptr(), output_scales.data_ptr(), 0), expansion, 0, plan
        )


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
        assert spec.codebook is not None
        super().__init__(spec, part_rows, device, tiles, backward, spec.bits)
        self._table = _pair_table(spec.codebook, spec.bits, backward, device)
        self._weights_at = lru_cache(maxsize=256)(self._describe)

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
        packed = _aligned(packed)
        weights = self._weights_at(packed.data_ptr())
        return self._launch(x, weights, expansion, 0 if bounds is None else bounds.data_ptr(), plan)

    def _describe(self, packed: int) -> tuple[bytes | int, ...]:
        spec = self._spec

        def plane(skipped_bits: int, bits: int) -> bytes:
            start = packed + spec.codes_offset + spec.padded_columns * skipped_bits // 8
            shape = (spec.stacked_rows, spec.padded_columns * bits // 8)
            return driver.tensor_map(start, 1, shape, spec.row_bytes, (OUTPUTS, STAGE_DEPTH * bits // 8))

        planes = (plane(0, 2), plane(2, 1)) if spec.bits == 3 else (plane(0, spec.bits), b"")
        return (
            *planes,
            packed + spec.block_scales_offset,
            packed + spec.row_scales_offset,
            self._table.data_ptr(),
        )


@cache
def start_compiling(variant: Variant) -> Future[bytes]:
    """It takes seconds, beside the rest of the start-up."""
    return _COMPILERS.submit(cached_cubin, variant.sources())


@cache
def load_kernel(variant: Variant, device: torch.device) -> driver.Kernel:
    index = torch.cuda.current_device() if device.index is None else device.index
    cubin = start_compiling(variant).result()
    return driver.Kernel(cubin, "lowbit_gemm", index, THREADS, variant.shared_bytes)


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


@lru_cache(maxsize=2**14)
def _rows_map(address: int, item_bytes: int, rows: int, width: int, box_rows: int) -> bytes:
    """The allocator's addresses recur from layer to layer."""
    return driver.tensor_map(
        address, item_bytes, (rows, width), item_bytes * width, (box_rows, 128 // item_bytes)
    )


@cache
def _pair_table(codebook: Codebook, bits: int, backward: bool, device: torch.device) -> Tensor:
    """Both values of each pair of codes, at the index that decode.cuh makes of them."""
    index = torch.arange(4**bits, device="cpu")
    codes = index % 2**bits, index >> bits
    if bits == 3 and not backward:
        codes = index & 3 | index >> 2 & 4, index >> 2 & 3 | index >> 3 & 4
    values = torch.tensor(codebook.values, device="cpu")
    return values[torch.stack(codes, 1)].to(device, torch.bfloat16)
