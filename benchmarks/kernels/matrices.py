"""Random matrices on a GPU, in so many copies that none is in its cache when its turn comes."""

from collections.abc import Callable
from itertools import cycle

import torch

from loftshard.format.codebook import default_codebook
from loftshard.format.layout import MatrixSpec, lay_out

_UNCACHED_BYTES = 2**27  # over twice an H100's L2
_MOST_COPIES = 64


def matrix_spec(rows: int, columns: int, bits: int = 4, lora_rank: int = 64) -> tuple[MatrixSpec, int]:
    """A layer of one matrix: its spec, and the bytes of its `packed`."""
    layer = lay_out("", [MatrixSpec("", rows, columns, bits, default_codebook(bits), lora_rank, 1.0)])
    return layer.matrices[0], layer.packed_bytes


def random_packed_on_gpu(spec: MatrixSpec, size_bytes: int) -> torch.Tensor:
    packed = torch.randint(0, 256, (size_bytes,), dtype=torch.uint8, device="cuda")
    packed[spec.row_scales_offset :].view(torch.float32).fill_(5e-6)
    return packed.view(torch.bfloat16)


def copies_for(size_bytes: int) -> int:
    return min(-(-_UNCACHED_BYTES // size_bytes), _MOST_COPIES)


def rotating(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return cycle([tensor.clone() for _ in range(copies_for(tensor.nbytes))]).__next__
