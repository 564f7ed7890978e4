"""A variant's machine code on a GPU, and the arguments that tell it where a stored matrix lies."""

import struct
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache

import torch
from torch import Tensor

from loftshard.format.codebook import Codebook
from loftshard.format.layout import MatrixSpec
from loftshard.kernels.hopper import driver
from loftshard.kernels.hopper.config import OUTPUTS, STAGE_DEPTH, THREADS, Variant
from loftshard.kernels.hopper.nvrtc import cached_cubin
from loftshard.kernels.launch import multiprocessors

ARGUMENTS = struct.Struct("128s" * 5 + "11Q13i52x")  # `Arguments`, in layout.cuh
_COMPILERS = ThreadPoolExecutor(max_workers=8)


class MatrixKernel:
    """One direction of a matrix, or of a stack of experts."""

    def __init__(self, spec: MatrixSpec, device: torch.device, variant: Variant) -> None:
        self._spec, self._device, self._variant = spec, device, variant
        self._width, self._depth = (
            (spec.columns, spec.rows) if variant.backward else (spec.rows, spec.columns)
        )
        self._sizes = (spec.rows, spec.columns, spec.blocks_per_row, spec.experts or 1)
        self._multiprocessors = multiprocessors(device)
        self._weights_at = lru_cache(maxsize=256)(self._describe)
        # Integers need no table. It is made now, since a CUDA graph's capture cannot copy from the host.
        self._table = 0
        if spec.codebook and variant.bits != 8:
            self._table = _pair_table(spec.codebook, spec.bits, variant.backward, device).data_ptr()
        start_compiling(variant)

    def compile(self) -> None:
        """It is under way."""

    @cached_property
    def _kernel(self) -> driver.Kernel:
        return load_kernel(self._variant, self._device)

    def _describe(self, packed: int) -> tuple[bytes | int, ...]:
        """The arguments from `codes` to `table`."""
        spec = self._spec

        def plane(skipped_bits: int, bits: int) -> bytes:
            start = packed + spec.codes_offset + spec.padded_columns * skipped_bits // 8
            shape = (spec.stacked_rows, spec.padded_columns * bits // 8)
            return driver.tensor_map(start, 1, shape, spec.row_bytes, (OUTPUTS, STAGE_DEPTH * bits // 8))

        planes = (plane(0, 2), plane(2, 1)) if spec.bits == 3 else (plane(0, spec.bits), b"")
        return (*planes, packed + spec.block_scales_offset, packed + spec.row_scales_offset, self._table)


@cache
def start_compiling(variant: Variant) -> Future[bytes]:
    """It takes seconds, beside the rest of the start-up."""
    return _COMPILERS.submit(cached_cubin, variant.sources())


@cache
def load_kernel(variant: Variant, device: torch.device) -> driver.Kernel:
    index = torch.cuda.current_device() if device.index is None else device.index
    cubin = start_compiling(variant).result()
    return driver.Kernel(cubin, variant.tiles.function, index, THREADS, variant.shared_bytes)


def aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


@cache
def _pair_table(codebook: Codebook, bits: int, backward: bool, device: torch.device) -> Tensor:
    """Both values of each pair of codes, at the index that decode.cuh makes of them."""
    index = torch.arange(4**bits, device="cpu")
    codes = index % 2**bits, index >> bits
    if bits == 3 and not backward:
        codes = index & 3 | index >> 2 & 4, index >> 2 & 3 | index >> 3 & 4
    values = torch.tensor(codebook.values, device="cpu")
    return values[torch.stack(codes, 1)].to(device, torch.bfloat16)
