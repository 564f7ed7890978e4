"""Stream a GGUF file: the `gguf` package writes the header, and each tensor follows as it is computed."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftshard.base.errors import import_extra
from loftshard.export.stream import Advance
from loftshard.quantize.grid import GridMatrix

# Values are int, float, bool, str or a list of one of those. A key whose value is None is left out.
Metadata = dict[str, Any]

F32, BF16, Q8_0 = "F32", "BF16", "Q8_0"  # ggml's names; the 4-bit types are IQ4_NL and Q4_0
BLOCK_SIZE = 32  # weights that share a scale, in all three quantized types
_BAND_WEIGHTS = 2**22


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # in PyTorch's order
    type: str
    compute: Callable[[], Tensor | GridMatrix]

    @property
    def size_bytes(self) -> int:
        gguf = import_gguf()
        weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * block_bytes


def import_gguf() -> ModuleType:
    return import_extra("gguf", "gguf", "--format gguf")


def write_gguf(
    path: Path,
    architecture: str,
    main_type: str,
    metadata: Metadata,
    tensors: Sequence[GgufTensor],
    advance: Advance,
) -> None:
    gguf = import_gguf()
    header = gguf.GGUFWriter(path, architecture)
    header.add_file_type(gguf.LlamaFileType[f"MOSTLY_{main_type}"])
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            header.add_key_value(key, value, kind)
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType[tensor.type]
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, kind)
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()

    # The package would want each tensor whole, and its error for a full disk has no errno.
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % header.data_alignment))
            written = sum(file.write(band.numpy().data) for band in _encoded(tensor.compute(), tensor.type))
            assert written == tensor.size_bytes, tensor.name
            advance(written)
        file.write(bytes(-file.tell() % header.data_alignment))


def _encoded(value: Tensor | GridMatrix, ggml_type: str) -> Iterable[Tensor]:
    """The tensor's bytes, a band at a time."""
    if isinstance(value, GridMatrix):
        count = _BAND_WEIGHTS // BLOCK_SIZE
        codes, scales = value.codes.reshape(-1, BLOCK_SIZE), value.scales.reshape(-1, 1)
        for some_codes, their_scales in zip(codes.split(count), scales.split(count), strict=True):
            yield _blocks(some_codes, their_scales, ggml_type)
        return
    for band in value.flatten().split(_BAND_WEIGHTS):
        if ggml_type == Q8_0:
            gguf = import_gguf()
            yield torch.from_numpy(gguf.quantize(band.float().numpy(), gguf.GGMLQuantizationType.Q8_0))
        else:
            yield band.to({F32: torch.float32, BF16: torch.bfloat16}[ggml_type]).view(torch.uint8)


def _blocks(codes: Tensor, scales: Tensor, ggml_type: str) -> Tensor:
    """A block is its fp16 scale, then 32 int8s, or 16 bytes with weight j below and weight j + 16 above."""
    packed = codes ^ 0x80 if ggml_type == Q8_0 else codes[:, :16] | codes[:, 16:] << 4
    return torch.cat([scales.contiguous().view(torch.uint8), packed], dim=1)
