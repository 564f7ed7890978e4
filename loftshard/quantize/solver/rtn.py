"""Round-to-nearest (RTN) quantization, and what GPTQ shares with it: codebook lookup, scales and bit packing."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from loftshard.format.codebook import Codebook
from loftshard.format.codes import compress_scales, expand_scales, pack_codes, row_scales_for
from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import PackedMatrix

# GPTQ rounds by looking up one of this many cells on each side of zero, which is several times faster
# than a binary search. A cell is 1/160 of NF4's smallest step.
CELLS = 2048


@dataclass(frozen=True)
class LookupTable:
    """A codebook on a device."""

    values: Tensor  # float32 [2**bits]
    midpoints: Tensor
    cell_values: Tensor  # float32 [2 * CELLS]: the nearest value for each cell of [-1, 1]

    def codes(self, normalized: Tensor) -> Tensor:
        return torch.bucketize(normalized.contiguous(), self.midpoints, out_int32=True)


@cache
def lookup_table(codebook: Codebook, device: torch.device) -> LookupTable:
    values = torch.tensor(codebook.values)
    midpoints = (values[1:] + values[:-1]) / 2
    centres = (torch.arange(2 * CELLS) + 0.5) / CELLS - 1
    cell_values = values[torch.bucketize(centres, midpoints)]
    return LookupTable(values.to(device), midpoints.to(device), cell_values.to(device))


@dataclass(frozen=True)
class Quantized:
    """Q for a batch of matrices: one, or some experts of a stack."""

    values: Tensor  # float32 [batch, rows, columns], exactly what `packed` decodes to
    packed: PackedMatrix


def as_stored(scales: Tensor, row_scales: Tensor | None) -> Tensor:
    """The nearest scales [..., rows, any] that the format can hold. With no row scales they stay float32."""
    if row_scales is None:
        return scales
    return expand_scales(compress_scales(scales, row_scales), row_scales)


def from_codes(
    codes: Tensor, scales: Tensor, row_scales: Tensor | None, table: LookupTable, spec: MatrixSpec
) -> Quantized:
    """From uint8 codes [batch, rows, padded columns] and scales [batch, rows, blocks] that are `as_stored`."""
    values = table.values.index_select(0, codes.flatten().int()).view(*scales.shape, spec.block_size)
    values *= scales.unsqueeze(-1)
    stored = scales if row_scales is None else compress_scales(scales, row_scales)
    packed = PackedMatrix(
        pack_codes(codes.flatten(0, 1), spec.bits),
        stored.flatten(0, 1),
        None if row_scales is None else row_scales.flatten(),
    )
    return Quantized(values.flatten(2)[..., : spec.columns], packed)


def round_to_nearest(weight: Tensor, spec: MatrixSpec, codebook: Codebook) -> Quantized:
    """RTN with absmax scales, as in QLoRA: each block's scale is its largest magnitude."""
    table = lookup_table(codebook, weight.device)
    if spec.padded_columns > spec.columns:
        weight = pad(weight, (0, spec.padded_columns - spec.columns))
    blocks = weight.unflatten(-1, (-1, spec.block_size))
    absmax = torch.linalg.vector_norm(blocks, float("inf"), dim=-1)
    row_scales = row_scales_for(absmax.amax(-1)) if spec.scale_format == "int8" else None
    scales = as_stored(absmax, row_scales)
    codes = table.codes(blocks / torch.where(scales == 0, 1.0, scales).unsqueeze(-1)).byte()
    return from_codes(codes.flatten(2), scales, row_scales, table, spec)
