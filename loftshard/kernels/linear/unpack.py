"""The Triton function that turns stored bytes into a tile of weights. Every low-bit kernel calls it.

Its form is dictated by Triton's compiler, which keeps a tile in the registers of the tensor cores only
if every input of the arithmetic is a load. A `tl.arange` or a scalar among them sends each tile through
shared memory, so shift counts and even the table's address are loaded, from `lookup_table`.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.codebook import Codebook
from loftshard.format.layout import PACKED_ALIGNMENT_BYTES, MatrixSpec
from loftshard.kernels.launch import compile_target

# The parts of `lookup_table`, in 32-bit words: 256 values, the numbers 0 to 31, the table's own address.
_COUNTING = tl.constexpr(256)
_ADDRESS = tl.constexpr(288)
_ALIGNMENT = tl.constexpr(PACKED_ALIGNMENT_BYTES)


@cache
def lookup_table(codebook: Codebook, device: torch.device) -> Tensor:
    """The codebook, repeated to 256 values so that a lookup may ignore the bits above a code."""
    values = torch.tensor(codebook.values, dtype=torch.float32, device="cpu")
    table = torch.empty(_ADDRESS.value + 2, dtype=torch.int32, device=device)
    parts = (
        values.repeat(256 // len(values)).view(torch.int32),
        torch.arange(32, dtype=torch.int32, device="cpu"),
        torch.tensor([table.data_ptr()], dtype=torch.uint64, device="cpu").view(torch.int32),
    )
    return table.copy_(torch.cat(parts))


def _lookup_method(codebook: Codebook) -> str:
    if codebook.values == tuple((code - 128) / 128 for code in range(256)):
        return "integer"
    return compile_target().lookup if len(codebook.values) <= 32 else "gather"


def matrix_arguments(spec: MatrixSpec, device: torch.device) -> dict[str, Any]:
    """The arguments, by name, that tell a kernel where a matrix lies in `packed` and how to read it."""
    assert spec.codebook is not None
    return {
        "table": lookup_table(spec.codebook, device),
        # Counted in units of the alignment, from which the compiler learns that wide loads are safe.
        "codes_at": spec.codes_offset // PACKED_ALIGNMENT_BYTES,
        "block_scales_at": spec.block_scales_offset // PACKED_ALIGNMENT_BYTES,
        "row_scales_at": spec.row_scales_offset // PACKED_ALIGNMENT_BYTES,
        "rows": spec.stacked_rows,
        "columns": spec.columns,
        "blocks": spec.blocks_per_row,
        "BITS": spec.bits,
        "INT8_SCALES": spec.scale_format == "int8",
        "LOOKUP": _lookup_method(spec.codebook),
    }


# One compiled kernel serves a matrix wherever it lies: name these in `do_not_specialize`.
OFFSETS = ["codes_at", "block_scales_at", "row_scales_at"]


@triton.jit
def segment(packed, at):
    """A pointer to the 32-bit words of one segment of `packed`."""
    return packed.to(tl.pointer_type(tl.int32)) + at.to(tl.int64) * (_ALIGNMENT // 4)


@triton.jit
def _fields(plane, row_words, live, first_block, blocks, table, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    """int32 [rows, 64 * BLOCKS]: each field of WIDTH bits at the bottom of its word, later fields above."""
    word = first_block * (2 * WIDTH) + tl.arange(0, BLOCKS * 2 * WIDTH)[None, :]
    words = tl.load(plane + row_words[:, None] + word, live[:, None] & (word < blocks * (2 * WIDTH)), other=0)
    shifts = tl.load(table + _COUNTING + tl.arange(0, 32 // WIDTH)[None, None, :]) * WIDTH
    return tl.reshape(words[:, :, None] >> shifts, (live.shape[0], 64 * BLOCKS))


@triton.jit
def _look_up(codes, table, LOOKUP: tl.constexpr):
    if LOOKUP == "shuffle":
        # Lane i of a warp holds value i, and a code names the lane to read: one instruction, exact.
        address = tl.load((table + _ADDRESS).to(tl.pointer_type(tl.int64)) + tl.arange(0, 1)[:, None])
        held = tl.inline_asm_elementwise(
            "{.reg .b32 lane; .reg .b64 at; mov.u32 lane, %laneid;"
            " mad.wide.u32 at, lane, 4, $1; ld.global.nc.b32 $0, [at];}",
            "=r,l", [address], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
        return tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;",
            "=r,r,r", [held, codes], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    elif LOOKUP == "integer":
        return (codes & 255).to(tl.float32) * (1 / 128) - 1
    else:
        return tl.load(table + (codes & 255)).to(tl.float32, bitcast=True)


@triton.jit
def weight_tile(
    packed, table, codes_at, block_scales_at, row_scales_at, blocks, row, live, first_block,
    BITS: tl.constexpr, INT8_SCALES: tl.constexpr, LOOKUP: tl.constexpr, BLOCKS: tl.constexpr,
    FETCH_AHEAD: tl.constexpr = False,
):  # fmt: skip
    """float32 [len(row), 64 * BLOCKS]: Q at the rows `row`, from column 64 * first_block on.

    It equals the reference dequantizer to the bit. Rows that are not `live`, and blocks past the row's
    end, are zero. The columns that pad a row's last block hold any finite number.

    In a loop, the compiler fetches ahead only whole words. `FETCH_AHEAD` reads the levels as such, which
    speeds up a loop that only writes, and slows down one that multiplies by the tile.
    """
    row = row.to(tl.int64)
    plane = segment(packed, codes_at)
    row_words = row * (blocks * (2 * BITS))
    if BITS == 3:
        low = _fields(plane, row_words, live, first_block, blocks, table, 2, BLOCKS)
        high = _fields(plane + blocks * 4, row_words, live, first_block, blocks, table, 1, BLOCKS)
        codes = (low & 3) | (high << 2)
    else:
        codes = _fields(plane, row_words, live, first_block, blocks, table, BITS, BLOCKS)

    block = first_block + tl.arange(0, BLOCKS)[None, :]
    inside = live[:, None] & (block < blocks)
    at = row[:, None] * blocks + block
    if INT8_SCALES:
        levels = segment(packed, block_scales_at)
        if FETCH_AHEAD:
            four = tl.load(levels + (at >> 2), inside, other=0)
            level = (four << (24 - 8 * (at.to(tl.int32) & 3)) >> 24).to(tl.float32)
        else:
            level = tl.load(levels.to(tl.pointer_type(tl.int8)) + at, inside, other=0).to(tl.float32)
        # A load for each block, not each row: the compiler repeats a very small load in every thread.
        row_scale = tl.load(segment(packed, row_scales_at) + row[:, None] + block * 0, live[:, None], other=0)
        scale = row_scale.to(tl.float32, bitcast=True) * (level * tl.abs(level))
    else:
        scale = tl.load(segment(packed, block_scales_at) + at, inside, other=0).to(tl.float32, bitcast=True)
    values = tl.reshape(_look_up(codes, table, LOOKUP), (row.shape[0], BLOCKS, 64))
    return tl.reshape(values * scale[:, :, None], (row.shape[0], 64 * BLOCKS))
