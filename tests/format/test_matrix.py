"""The stored bytes, against a decoder written from docs/format.md with plain integers."""

import struct

import pytest
import torch

from loftshard.format.codebook import NF4, default_codebook
from loftshard.format.codes import compress_scales, expand_scales, pack_codes, row_scales_for, unpack_codes
from loftshard.format.layout import MatrixSpec, lay_out
from loftshard.format.matrix import dequantize, view_matrix


def spec_of(bits, rows=3, columns=100, **details):
    return MatrixSpec("w", rows, columns, bits, default_codebook(bits), 2, 1.0, **details)


def decode_by_hand(raw, spec, row, column):
    start = spec.codes_offset + row * spec.row_bytes

    def field(plane_start, width):
        return raw[plane_start + column * width // 8] >> (column * width % 8) & (2**width - 1)

    three = spec.bits == 3
    code = (
        field(start, 2) + 4 * field(start + spec.padded_columns // 4, 1) if three else field(start, spec.bits)
    )
    block = row * spec.blocks_per_row + column // 64
    if spec.scale_format == "float32":
        (scale,) = struct.unpack_from("<f", raw, spec.block_scales_offset + 4 * block)
    else:
        (level,) = struct.unpack_from("b", raw, spec.block_scales_offset + block)
        scale = struct.unpack_from("<f", raw, spec.row_scales_offset + 4 * row)[0] * level * abs(level)
    return spec.codebook.values[code] * scale


@pytest.mark.parametrize("scale_format", ["int8", "float32"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_dequantizer_reads_what_the_format_describes(bits, scale_format):
    torch.manual_seed(bits)
    layer = lay_out("layer", [spec_of(4), spec_of(bits, experts=2, scale_format=scale_format)])
    spec, raw = layer.matrices[1], torch.randint(256, (layer.packed_bytes,), dtype=torch.uint8)
    matrix = view_matrix(raw.view(torch.bfloat16), spec)
    (matrix.block_scales if matrix.row_scales is None else matrix.row_scales).normal_()
    stored = raw.numpy().tobytes()
    expected = [[decode_by_hand(stored, spec, row, column) for column in range(100)] for row in range(6)]
    torch.testing.assert_close(
        dequantize(matrix, spec), torch.tensor(expected).view(2, 3, 100), rtol=3e-7, atol=0
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_packing_wastes_no_bit_and_loses_none(bits):
    codes = torch.randint(2**bits, (5, 192), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    packed = pack_codes(codes, bits)
    assert packed.shape == (5, 192 * bits // 8)
    assert torch.equal(unpack_codes(packed, bits), codes)


def test_nf4_is_the_table_of_bitsandbytes():
    from bitsandbytes.functional import get_4bit_type

    assert list(NF4.values) == get_4bit_type("nf4", device="cpu").tolist()


def test_scales_cost_at_most_015_bit_at_width_4096():
    spec = spec_of(4, rows=4096, columns=4096)
    assert 8 * spec.stored_bytes / spec.weight_count - 4 <= 0.15


def test_compressed_scales_keep_signs_zeros_and_small_blocks_beside_an_outlier():
    scales = torch.tensor([[100.0, -70.0, 1.0, -0.1, 0.0], [0.0] * 5])
    row_scales = row_scales_for(scales.abs().amax(1))
    restored = expand_scales(compress_scales(scales, row_scales), row_scales)
    torch.testing.assert_close(restored, scales, rtol=0.05, atol=0)


def test_segments_are_aligned_and_never_overlap():
    layer = lay_out("layer", [spec_of(3, 7, 65), MatrixSpec("v", 5, 9, 16, None, 0, 1.0), spec_of(2, 1, 1)])
    spans = sorted(
        (getattr(matrix, f"{kind}_offset"), getattr(matrix, f"{kind}_bytes"))
        for matrix in layer.matrices
        for kind in ("codes", "block_scales", "row_scales")
    )
    assert all(offset % 128 == 0 for offset, _ in spans)
    ends = [offset for offset, _ in spans[1:]] + [layer.packed_bytes]
    assert all(offset + size <= end for (offset, size), end in zip(spans, ends, strict=True))
