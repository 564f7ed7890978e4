"""Decode a source that was published in FP8, MXFP4 or compressed-tensors, one stored tensor at a time.

A weight's codes and scales become one bf16 tensor under the key that a 16-bit checkpoint would have. So
renaming, stacking experts and carrying unused tensors work on it as on any other checkpoint.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from loftshard.base.errors import UserError
from loftshard.hf.stored.files import StoredTensor, damaged
from loftshard.hf.stored.quantization_config import SourceQuantization

# What a quantized checkpoint keeps for its activations and KV cache, which a 16-bit model has no use for.
LEFTOVER_SCALE = re.compile(
    r"[._]((input|output|activation|weight|q|k|v|kv|prob)(_global)?_(scale(_ub)?|zero_point)|qscale_act)$"
)

_FP8 = ("F8_E4M3", "F8_E5M2")
_MICROSCALING_BLOCKS = ((1, 32), (1, 16))  # fixed by the MX formats and by NVFP4
_BAND_WEIGHTS = 2**22  # decoded at a time, since the float32 temporaries are several times the result

Unpack = Callable[[Tensor], Tensor]  # rows of stored codes to their float32 values


def decoded(stored: Mapping[str, StoredTensor], scheme: SourceQuantization | None) -> dict[str, StoredTensor]:
    """`stored`, with each low-precision weight in the place of its parts. The caller refuses any that is left."""
    tensors = dict(stored)
    for key, codes in stored.items():
        if key not in tensors:
            continue
        if key.endswith("_blocks") and codes.dtype == "U8":
            name = key.removesuffix("_blocks")
            if scales := tensors.pop(f"{name}_scales", None):
                tensors[name] = _mxfp4_experts(key, tensors.pop(key), scales)
        elif key.endswith("_packed") and scheme and codes.dtype in ("I32", "U8"):
            name = key.removesuffix("_packed")
            if f"{name}_scale" in tensors:
                tensors[name] = _packed(name, tensors, scheme)
        elif scale_key := next((each for each in _scale_keys(key, codes, scheme) if each in tensors), None):
            tensors[key] = _one_per_byte(key, tensors, tensors.pop(scale_key), scheme)
    return tensors


def _scale_keys(key: str, codes: StoredTensor, scheme: SourceQuantization | None) -> Iterator[str]:
    """Where the makers keep a weight's scales. Despite its name, `scale_inv` too is multiplied by."""
    is_codes = codes.dtype in _FP8 or (codes.dtype == "I8" and scheme is not None)
    if len(codes.shape) < 2:
        return
    if is_codes or scheme:
        yield f"{key}_scale_inv"
    if is_codes:
        module = key.removesuffix(".weight")
        yield from (f"{key}_scale", f"{module}.weight_scale", f"{module}.scale", f"{module}.qscale_weight")


def _mxfp4_experts(key: str, blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    if len(blocks.shape) != 4 or blocks.shape[:-1] != scales.shape:
        raise _misfit(key, blocks, scales)
    experts, rows, groups, group_bytes = blocks.shape
    shape = (experts, 2 * groups * group_bytes, rows)

    def read() -> Tensor:
        weight, codes, exponents = torch.empty(shape, dtype=torch.bfloat16), blocks.read(), scales.read()
        for expert in range(experts):
            one = slice(expert, expert + 1)
            weight[one] = convert_moe_packed_tensors(codes[one], exponents[one].view(torch.uint8))
        return weight

    return StoredTensor(blocks.path, "BF16", shape, read, decoded_from="MXFP4")


def _one_per_byte(
    key: str, tensors: dict[str, StoredTensor], scales: StoredTensor, scheme: SourceQuantization | None
) -> StoredTensor:
    """FP8 or INT8. In an FP8 checkpoint, an int8 tensor holds two FP4 codes in each byte."""
    codes = tensors[key]
    if codes.dtype == "I8" and not (scheme and scheme.integer_bits):
        shape = (*codes.shape[:-1], 2 * codes.shape[-1])
        return _Weight(key, shape, codes, _unpack_fp4, scales).stored("MXFP4", scheme)
    zero_points, groups = (tensors.pop(f"{key}_{part}", None) for part in ("zero_point", "g_idx"))
    weight = _Weight(key, codes.shape, codes, Tensor.float, scales, zero_points, groups)
    return weight.stored("INT8" if codes.dtype == "I8" else "FP8", scheme)


def _packed(name: str, tensors: dict[str, StoredTensor], scheme: SourceQuantization) -> StoredTensor:
    """compressed-tensors' packed formats: integers in int32 words, or FP4 in bytes."""
    codes, scales = tensors.pop(f"{name}_packed"), tensors.pop(f"{name}_scale")
    stated, zero_points, groups, divisor = (
        tensors.pop(f"{name}_{part}", None) for part in ("shape", "zero_point", "g_idx", "global_scale")
    )
    *leading, words = codes.shape
    if codes.dtype == "U8":
        weight = _Weight(name, (*leading, 2 * words), codes, _unpack_fp4, scales, divisor=divisor)
        return weight.stored("NVFP4" if divisor else "MXFP4", scheme)
    columns = int(stated.read().flatten()[-1]) if stated else None
    widths = [bits for bits in scheme.integer_bits if columns is None or -(-columns * bits // 32) == words]
    if len(widths) != 1:
        raise damaged(codes.path, f"has a {name}_packed whose size fits no bit width of config.json")
    unpack = partial(_unpack_integers, bits=widths[0])
    shape = (*leading, columns or words * 32 // widths[0])
    weight = _Weight(name, shape, codes, unpack, scales, zero_points, groups)
    return weight.stored(f"INT{widths[0]}", scheme)


def _unpack_integers(words: Tensor, bits: int) -> Tensor:
    """Earlier codes take a word's lower bits, and each is stored with half its range added."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(-2).float() - 2 ** (bits - 1)


def _unpack_fp4(pairs: Tensor) -> Tensor:
    pairs = pairs.view(torch.uint8)
    return torch.tensor(FP4_VALUES)[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).int()]


@dataclass(frozen=True)
class _Weight:
    """(code - zero point) × scale, where a grid of scales covers the last two dimensions in blocks.

    One scale for the tensor, for each channel or for each group of a row are all such grids.
    """

    key: str
    shape: tuple[int, ...]
    codes: StoredTensor
    unpack: Unpack
    scales: StoredTensor
    zero_points: StoredTensor | None = None
    groups: StoredTensor | None = None  # each column's group, where GPTQ reordered the columns
    divisor: StoredTensor | None = None  # of all scales

    def stored(self, kind: str, scheme: SourceQuantization | None) -> StoredTensor:
        grid = self._grid()
        block = self._block(grid, scheme.blocks if scheme else ())
        return StoredTensor(self.codes.path, "BF16", self.shape, partial(self._read, grid, block), kind)

    def _grid(self) -> tuple[int, ...]:
        """The scales' shape, with as many dimensions as the weight has."""
        stated, dimensions = self.scales.shape, len(self.shape)
        grid = (*stated, *[1] * dimensions)[:dimensions]
        unblocked = grid if len(stated) < dimensions else grid[:-2]
        if math.prod(grid) != math.prod(stated) or any(
            count not in (1, size) for count, size in zip(unblocked, self.shape, strict=False)
        ):
            raise _misfit(self.key, self.codes, self.scales)
        if dimensions > 2 and grid[-2:] == (self.shape[-1], 1) != (self.shape[-2], 1):
            return (*grid[:-2], 1, grid[-2])  # the output channels of a transposed stack
        return grid

    def _block(self, grid: tuple[int, ...], configured: tuple[tuple[int, int], ...]) -> tuple[int, int]:
        """The config's block comes first, since the last block of a row or column may be cut short."""
        (rows, columns), (down, across) = self.shape[-2:], grid[-2:]
        for height, width in configured:
            if (-(-rows // height), -(-columns // width)) == (down, across):
                return height, width
        # Any other block would be a guess: some models restart their blocks at each attention head.
        for height, width in ((rows, columns), (1, columns), (rows, 1), *_MICROSCALING_BLOCKS):
            if (down * height, across * width) == (rows, columns):
                return height, width
        raise _misfit(self.key, self.codes, self.scales)

    def _read(self, grid: tuple[int, ...], block: tuple[int, int]) -> Tensor:
        rows, columns = self.shape[-2:]

        def by_matrix(values: Tensor) -> Tensor:
            return values.reshape(grid).expand(*self.shape[:-2], -1, -1).reshape(-1, *grid[-2:])

        scales, zero_points = by_matrix(self._scales()), self._zero_points(grid)
        zero_points = None if zero_points is None else by_matrix(zero_points)
        codes = self.codes.read().reshape(len(scales), rows, -1)
        down, across = torch.arange(rows) // block[0], self._column_groups(block[1])
        weight = torch.empty(len(scales), rows, columns, dtype=torch.bfloat16)
        height = max(1, _BAND_WEIGHTS // columns)
        for matrix in range(len(scales)):
            for band in (slice(start, start + height) for start in range(0, rows, height)):
                values = self.unpack(codes[matrix, band])[:, :columns]
                if zero_points is not None:
                    values = values - zero_points[matrix, down[band]][:, across]
                weight[matrix, band] = values * scales[matrix, down[band]][:, across]
        return weight.view(self.shape)

    def _scales(self) -> Tensor:
        scales: Any = self.scales.read()
        if scales.dtype is torch.uint8:  # exponents
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.float() / self.divisor.read().float() if self.divisor else scales.float()

    def _zero_points(self, grid: tuple[int, ...]) -> Tensor | None:
        if self.zero_points is None:
            return None
        points = self.zero_points.read()
        if points.dtype is torch.int32 and points.ndim > 1:  # packed as the codes are, but down the columns
            return self.unpack(points.mT).mT[..., : grid[-2], :]
        return points.float()

    def _column_groups(self, width: int) -> Tensor:
        groups = self.groups.read().long() if self.groups else None
        return torch.arange(self.shape[-1]) // width if groups is None or groups.min() < 0 else groups


def _misfit(key: str, codes: StoredTensor, scales: StoredTensor) -> UserError:
    return UserError(
        f"{scales.path} has scales of the shape {list(scales.shape)}, which do not fit {key}, {list(codes.shape)}, in "
        "the blocks that config.json gives. If the download is whole, loftshard cannot decode this layout: give "
        "--model the model's 16-bit weights."
    )
