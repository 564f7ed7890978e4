"""The PyTorch fallback, for CPUs and for GPUs that Triton does not serve: dequantization, and LoRA's GEMMs.

               shrink         expand             weight gradient
    forward    xa = s x Aᵀ    y += xa Bᵀ         dB = dyᵀ xa
    backward   dyb = s dy B   dx += dyb A        dA = dybᵀ x

Up to three matrices are joined. A is [parts * lora_rank, columns] and B is [rows, lora_rank]: each part's
factor above the next one's.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from loftshard.format.codebook import Codebook
from loftshard.format.codes import unpack_codes
from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import PackedMatrix


@cache
def _byte_table(codebook: Codebook, bits: int, device: torch.device) -> Tensor:
    """float32 [256, codes per byte]: the values that each byte stands for."""
    values = torch.tensor(codebook.values, dtype=torch.float32, device="cpu")
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu").unsqueeze(-1)
    return values[unpack_codes(every_byte, bits).long()].to(device)


def dequantize_portable(matrix: PackedMatrix, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    """[rows of `matrix`, columns], equal to `loftshard.format.matrix.dequantize` to the last bit."""
    if spec.codebook is None:
        return matrix.codes.view(torch.bfloat16).to(dtype)
    codes = matrix.codes
    if spec.bits == 3:
        table = torch.tensor(spec.codebook.values, dtype=torch.float32, device=codes.device)
        values = table.index_select(0, unpack_codes(codes, 3).flatten().int())
    else:
        table = _byte_table(spec.codebook, spec.bits, codes.device)
        if codes.is_cpu:
            # A flat lookup of one wide element is several times quicker than one of a short row.
            wide = {2: torch.complex128, 4: torch.int64, 8: torch.float32}[spec.bits]
            table = table.view(wide).flatten()
        values = table.index_select(0, codes.flatten().int()).view(torch.float32)
    values = values.view(codes.shape[0], -1, spec.block_size).mul_(matrix.scales().unsqueeze(-1))
    return values.flatten(1)[:, : spec.columns].to(dtype)


class LoraGemms:
    """Every tensor is contiguous.

    With `dropout`, each part sees x under a mask of its own, which `seed` fixes.
    """

    def __init__(self, spec: MatrixSpec, part_rows: Sequence[int], dropout: float = 0.0) -> None:
        self._part_rows, self._lora_rank, self._dropout = list(part_rows), spec.lora_rank, dropout
        self._scale = spec.lora_scale / (1 - dropout)
        self._xa_width = len(part_rows) * spec.lora_rank

    def xa(self, x: Tensor, a: Tensor, seed: int = 0) -> Tensor:
        xa, count = x.new_empty((x.shape[0], self._xa_width)), len(self._part_rows) if self._dropout else 1
        for seen, a_part, xa_part in zip(
            self._dropped(x, seed), a.chunk(count), xa.chunk(count, 1), strict=True
        ):
            xa_part.addmm_(seen, a_part.T, beta=0, alpha=self._scale)
        return xa

    def dyb(self, dy: Tensor, b: Tensor) -> Tensor:
        dyb = dy.new_empty((dy.shape[0], self._xa_width))
        for dy_part, dyb_part, b_part in self._parts(dy, dyb, b):
            dyb_part.addmm_(dy_part, b_part, beta=0, alpha=self._scale)
        return dyb

    def add_to_output(self, y: Tensor, xa: Tensor, b: Tensor) -> None:
        for y_part, xa_part, b_part in self._parts(y, xa, b):
            y_part.addmm_(xa_part, b_part.T)

    def add_to_input_gradient(self, dx: Tensor, dyb: Tensor, a: Tensor, seed: int = 0) -> None:
        if not self._dropout:
            dx.addmm_(dyb, a)
            return
        parts = zip(
            self._masks(dx, seed), dyb.split(self._lora_rank, 1), a.split(self._lora_rank), strict=True
        )
        for mask, dyb_part, a_part in parts:
            dx.addcmul_(dyb_part @ a_part, mask)

    def write_gradients(
        self, x: Tensor, dy: Tensor, xa: Tensor, dyb: Tensor, da: Tensor, db: Tensor, seed: int = 0
    ) -> None:
        count = len(self._part_rows) if self._dropout else 1
        for seen, dyb_part, da_part in zip(
            self._dropped(x, seed), dyb.chunk(count, 1), da.chunk(count), strict=True
        ):
            da_part.addmm_(dyb_part.T, seen, beta=0)
        for dy_part, xa_part, db_part in self._parts(dy, xa, db):
            db_part.addmm_(dy_part.T, xa_part, beta=0)

    def _masks(self, x: Tensor, seed: int) -> Iterator[Tensor]:
        generator = torch.Generator(x.device).manual_seed(seed)
        for _ in self._part_rows:
            yield torch.empty_like(x).bernoulli_(1 - self._dropout, generator=generator)

    def _dropped(self, x: Tensor, seed: int) -> Iterable[Tensor]:
        """x as each part sees it; or just x, if they all see the same."""
        return (mask.mul_(x) for mask in self._masks(x, seed)) if self._dropout else [x]

    def _parts(self, wide: Tensor, xa: Tensor, tall: Tensor) -> Sequence[tuple[Tensor, ...]]:
        """Each part's columns of [tokens, rows] and of [tokens, parts * lora_rank], and its rows of a B."""
        rows = self._part_rows
        if len(rows) == 1:
            return [(wide, xa, tall)]
        xas = xa.split_with_sizes([self._lora_rank] * len(rows), 1)
        return list(zip(wide.split_with_sizes(rows, 1), xas, tall.split_with_sizes(rows), strict=True))
