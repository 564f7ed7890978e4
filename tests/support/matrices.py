"""Random stored matrices, and their products in float64 from the reference dequantizer."""

from dataclasses import dataclass

import torch

from loftshard.format.codebook import default_codebook
from loftshard.format.layout import MatrixSpec, lay_out
from loftshard.format.matrix import dequantize, view_lora, view_matrix
from tests.support.random_shards import random_lora, random_packed


@dataclass(frozen=True)
class Stored:
    specs: tuple[MatrixSpec, ...]
    packed: torch.Tensor
    lora: torch.Tensor

    @property
    def spec(self):
        return self.specs[0]

    def base(self, dtype=torch.float64):
        """The matrices' Q, one above another."""
        return torch.cat([dequantize(view_matrix(self.packed, spec), spec, dtype) for spec in self.specs])

    def merged(self, lora=None):
        """Their Q + sBA, in float64."""
        lora = self.lora.double() if lora is None else lora
        pairs = [view_lora(lora, spec) for spec in self.specs]
        return self.base() + self.spec.lora_scale * torch.cat([b @ a for a, b in pairs])


def stored(rows, columns, bits=4, lora_rank=8, device="cpu", dtype=torch.float32, codebook=None, **details):
    """One matrix for each of `rows`. Another lies before them, so that no offset is zero."""
    codebook = codebook or (default_codebook(bits) if bits < 16 else None)
    heights = [3, *([rows] if isinstance(rows, int) else rows)]
    specs = [
        MatrixSpec(f"m{i}", h, columns, bits, codebook, lora_rank, 1.5, **details)
        for i, h in enumerate(heights)
    ]
    layer, generator = lay_out("layer", specs), torch.Generator().manual_seed(bits)
    packed, lora = random_packed(layer, generator), random_lora(layer, generator)
    # LoRA as large as Q, so that no mistake in it hides in Q's rounding.
    return Stored(layer.matrices[1:], packed.to(device), (3 * lora).to(device, dtype))


def draw(*shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def error(actual, expected):
    """Relative, in the norm. Any comparison with it fails if `actual` holds a NaN."""
    assert actual.shape == expected.shape
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


def rotated(matrix):
    """In float64, by a Hadamard matrix that is built another way than the kernels'."""
    h = torch.tensor([[(-1) ** (i & j).bit_count() / 8 for j in range(64)] for i in range(64)])
    return (matrix.double().unflatten(1, (-1, 64)) @ h.to(matrix.device, torch.float64)).flatten(1)
