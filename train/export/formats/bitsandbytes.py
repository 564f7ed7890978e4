"""Our 4-bit codes and scales in bitsandbytes' NF4 layout. Nothing is quantized again.

bitsandbytes cuts the flattened matrix into blocks of 64, each with a float32 `absmax`. Where a row is a
whole number of blocks, those are our blocks and `absmax` is our scale, sign and all. Only the order within
a byte differs: there the first code is the high nibble.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prep.errors import UserError
from prep.format.codebook import NF4
from prep.format.layout import MatrixSpec
from prep.format.reader import ModelFolder
from prep.format.safetensors_io import TensorEntry
from prep.hf.weights import bitsandbytes_candidates, bitsandbytes_skips
from train.export.formats.peft import parameter_targets
from train.export.stream import Piece
from train.export.weights import TrainedModel

_BLOCK_SIZE = 64
_CPU_ROW_MULTIPLE = 32  # on processors with AVX512-BF16, bitsandbytes fails on any other height


@dataclass(frozen=True)
class Nf4Plan:
    packed: frozenset[str]  # the matrices that bitsandbytes holds
    left_out: tuple[str, ...]  # a sentence for each reason why others are stored unquantized
    quantization_config: dict[str, Any]


def require_nf4(shards: ModelFolder) -> None:
    remedy = "Use --format peft or --format merged, which hold any width."
    quantized = [matrix for matrix in shards.manifest.matrices if matrix.codebook]
    if not quantized:
        raise UserError(f"--format bnb holds 4-bit codes, and {shards.path} is all in 16 bits. {remedy}")
    for matrix in quantized:
        assert matrix.codebook
        if matrix.codebook.values != NF4.values:
            raise UserError(
                f"--format bnb holds only 4-bit NF4 codes, and {matrix.label} in {shards.path} has "
                f"{matrix.bits}-bit {matrix.codebook.name} codes. Quantizing again would change the model. "
                f"{remedy}"
            )


def plan_nf4(model: TrainedModel) -> Nf4Plan:
    candidates = bitsandbytes_candidates(model.skeleton)
    as_parameters = parameter_targets(model.manifest)
    reasons = {m.label: _obstacle(m, candidates, as_parameters) for m in model.manifest.matrices}
    skip_list = [name for name in candidates if reasons.get(name, True)]
    for label, reason in reasons.items():
        if not reason and bitsandbytes_skips(model.skeleton, label, skip_list):
            reasons[label] = "transformers keeps those modules out of bitsandbytes"
    labels_by_reason = defaultdict(list)
    for label, reason in reasons.items():
        if reason:
            labels_by_reason[reason].append(label)
    return Nf4Plan(
        frozenset(matrix.name for matrix in model.manifest.matrices if not reasons[matrix.label]),
        tuple(
            f"{len(labels)} of {len(reasons)} matrices, such as {labels[0]}, are stored unquantized, "
            f"because {reason}."
            for reason, labels in labels_by_reason.items()
        ),
        {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_compute_dtype": _dtype_text(model),
            "llm_int8_skip_modules": skip_list,
        },
    )


def nf4_piece(model: TrainedModel, matrix: MatrixSpec, key: str) -> Piece:
    state = {
        "quant_type": "nf4",
        "blocksize": _BLOCK_SIZE,
        "dtype": _dtype_text(model),
        "shape": [matrix.rows, matrix.columns],
    }
    text = json.dumps(state).encode()
    text += b" " * (-len(text) % 8)  # keeps the tensors that follow aligned
    entries = (
        TensorEntry(key, "U8", (matrix.weight_count // 2, 1)),
        TensorEntry(f"{key}.absmax", "F32", (matrix.weight_count // _BLOCK_SIZE,)),
        TensorEntry(f"{key}.quant_map", "F32", (len(NF4.values),)),
        TensorEntry(f"{key}.quant_state.bitsandbytes__nf4", "U8", (len(text),)),
    )
    return Piece(entries, partial(_nf4_values, model, matrix, text))


def _nf4_values(model: TrainedModel, matrix: MatrixSpec, state: bytes) -> list[Tensor]:
    stored = model.packed(matrix)
    return [
        ((stored.codes << 4) | (stored.codes >> 4)).view(-1, 1),
        stored.scales().flatten(),
        torch.tensor(NF4.values, dtype=torch.float32),
        torch.tensor(list(state), dtype=torch.uint8),
    ]


def _obstacle(matrix: MatrixSpec, candidates: list[str], as_parameters: set[str]) -> str | None:
    if not matrix.quantized:
        return "they were left in 16 bits"
    if matrix.experts is not None:
        return "bitsandbytes has no layer for stacked experts"
    if matrix.label not in candidates:
        return "transformers does not give this model's own linear class to bitsandbytes"
    if matrix.name in as_parameters:
        return "beside stacked experts PEFT adapts them as parameters, which cannot be 4-bit"
    if matrix.block_size != _BLOCK_SIZE or matrix.columns % _BLOCK_SIZE:
        return f"their rows are not whole blocks of {_BLOCK_SIZE}"
    if matrix.rows % _CPU_ROW_MULTIPLE:
        return (
            f"their outputs are not a multiple of {_CPU_ROW_MULTIPLE}, which bitsandbytes needs on some CPUs"
        )
    return None


def _dtype_text(model: TrainedModel) -> str:
    return str(model.dtype).removeprefix("torch.")
