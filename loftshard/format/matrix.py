"""A matrix's stored pieces, views of them in a layer's flat parameters, and the one reference dequantizer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loftshard.format.codes import expand_scales, unpack_codes
from loftshard.format.layout import LayerSpec, MatrixSpec


@dataclass(frozen=True)
class PackedMatrix:
    """Q as it is stored."""

    codes: Tensor  # uint8 [stacked_rows, row_bytes]; at 16 bits, the bytes of the bf16 weights
    block_scales: Tensor | None  # int8 or float32 [stacked_rows, blocks_per_row]; None at 16 bits
    row_scales: Tensor | None  # float32 [stacked_rows]; only beside int8 block scales

    def scales(self) -> Tensor:
        """float32 [stacked_rows, blocks_per_row]."""
        assert self.block_scales is not None, "a 16-bit matrix has no scales"
        if self.row_scales is None:
            return self.block_scales
        return expand_scales(self.block_scales, self.row_scales)


def view_matrix(packed: Tensor, spec: MatrixSpec) -> PackedMatrix:
    """Views into a layer's whole `packed` parameter. Nothing is copied or cast."""
    raw = packed.detach().view(torch.uint8)

    def segment(offset: int, size: int, dtype: torch.dtype) -> Tensor:
        return raw[offset : offset + size].view(dtype).view(spec.stacked_rows, -1)

    codes = segment(spec.codes_offset, spec.codes_bytes, torch.uint8)
    if not spec.quantized:
        return PackedMatrix(codes, None, None)
    if spec.scale_format == "float32":
        return PackedMatrix(
            codes, segment(spec.block_scales_offset, spec.block_scales_bytes, torch.float32), None
        )
    return PackedMatrix(
        codes,
        segment(spec.block_scales_offset, spec.block_scales_bytes, torch.int8),
        segment(spec.row_scales_offset, spec.row_scales_bytes, torch.float32).view(-1),
    )


def view_lora(lora: Tensor, spec: MatrixSpec) -> tuple[Tensor, Tensor]:
    """Views of A and B in a layer's whole `lora` parameter."""
    a = lora[spec.lora_a_offset : spec.lora_a_offset + spec.lora_a_elements]
    b = lora[spec.lora_b_offset : spec.lora_b_offset + spec.lora_b_elements]
    return a.view(spec.lora_a_shape), b.view(spec.lora_b_shape)


def dequantize(matrix: PackedMatrix, spec: MatrixSpec, dtype: torch.dtype = torch.float32) -> Tensor:
    """Q = codebook[code] * scale, in float32 (float64 if asked for), then rounded to `dtype`. Has `spec.shape`."""
    if spec.codebook is None:
        return matrix.codes.view(torch.bfloat16).view(spec.shape).to(dtype)
    exact = torch.promote_types(dtype, torch.float32)
    table = torch.tensor(spec.codebook.values, dtype=torch.float32, device=matrix.codes.device).to(exact)
    codes = unpack_codes(matrix.codes, spec.bits)
    values = table.index_select(0, codes.flatten().int()).view(spec.stacked_rows, -1, spec.block_size)
    values *= matrix.scales().to(exact).unsqueeze(-1)
    return values.flatten(1)[:, : spec.columns].reshape(spec.shape).to(dtype)


def as_in_model(weight: Tensor, spec: MatrixSpec) -> Tensor:
    """From `spec.shape` to the shape that transformers keeps."""
    return weight.mT if spec.transposed else weight


def flatten_packed(layer: LayerSpec, matrices: Sequence[PackedMatrix]) -> Tensor:
    """A layer's `packed` parameter, on the CPU: bytes typed bf16."""
    packed = torch.zeros(layer.packed_bytes // 2, dtype=torch.bfloat16)
    for spec, matrix in zip(layer.matrices, matrices, strict=True):
        slots = view_matrix(packed, spec)
        for slot, piece in zip(vars(slots).values(), vars(matrix).values(), strict=True):
            if slot is not None:
                assert (piece.dtype, piece.shape) == (slot.dtype, slot.shape), f"{spec.name} is off its spec"
                slot.copy_(piece)
    return packed


def flatten_lora(layer: LayerSpec, factors: Sequence[tuple[Tensor, Tensor] | None]) -> Tensor:
    """A layer's `lora` parameter, on the CPU, from each matrix's (A, B), or None at rank 0."""
    lora = torch.zeros(layer.lora_elements, dtype=torch.float32)
    for spec, pair in zip(layer.matrices, factors, strict=True):
        if pair is not None:
            for slot, factor in zip(view_lora(lora, spec), pair, strict=True):
                slot.copy_(factor.reshape(slot.shape))
    return lora
