"""`--format bnb`: a PEFT adapter, whose base has our codes in bitsandbytes' NF4 layout. Nothing is requantized.

bitsandbytes cuts the flattened matrix into blocks of 64, each with a float32 `absmax`. Where a row is a
whole number of blocks, those are our blocks and `absmax` is our scale, sign and all. Only the order within
a byte differs: there the first code is the high nibble.
"""

import json
from functools import partial

import torch
from torch import Tensor

from loftshard.base.errors import UserError
from loftshard.export.formats.base import refuse_replaced_modules, unquantized_warnings
from loftshard.export.formats.peft import AdapterWithBaseFormat, parameter_targets, refused_by_peft
from loftshard.export.settings import ExportSettings
from loftshard.export.stream import Piece
from loftshard.export.weights import TrainedModel
from loftshard.format.codebook import NF4
from loftshard.format.layout import MatrixSpec
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorEntry
from loftshard.hf.towers import tower_paths
from loftshard.hf.weights import bitsandbytes_candidates, bitsandbytes_skips

_BLOCK_SIZE = 64
_CPU_ROW_MULTIPLE = 32  # on processors with AVX512-BF16, bitsandbytes fails on any other out_features


class BitsandbytesFormat(AdapterWithBaseFormat):
    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        refuse_replaced_modules(model, settings, "bitsandbytes")
        reasons, skip_list = _plan(model)
        packers = {
            m.name: partial(_nf4_piece, model, m) for m in model.manifest.matrices if not reasons[m.label]
        }
        quantization_config = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_compute_dtype": _dtype_text(model),
            "llm_int8_skip_modules": skip_list,
        }
        super().__init__(model, settings, packers, quantization_config)
        self.warnings = [*self.warnings, *unquantized_warnings(reasons)]

    @classmethod
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        _require_nf4(shards)
        super().check(shards, settings)

    def usage(self) -> str:
        return super().usage() + (
            "\nDo not call `merge_and_unload`: on a 4-bit base it quantizes the merged weights again, which loses "
            "accuracy. For a merged model, use `train export --format merged`.\n"
        )

    def _base_description(self) -> str:
        return "the 4-bit NF4 weights that it was trained on, in bitsandbytes' format"


def _require_nf4(shards: ModelFolder) -> None:
    remedy = "Use --format peft or --format merged, which support any bit width."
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


def _plan(model: TrainedModel) -> tuple[dict[str, str | None], list[str]]:
    """For each matrix's label, why it must be stored unquantized, if it must; and the modules to skip."""
    candidates = bitsandbytes_candidates(model.skeleton)
    as_parameters = parameter_targets(model.manifest)
    reasons = {m.label: _why_unquantized(m, candidates, as_parameters) for m in model.manifest.matrices}
    reasons |= {m.label: "their adapters are merged into them" for m in refused_by_peft(model)}
    skip_list = [name for name in candidates if reasons.get(name, True)]
    # An entry also matches as a prefix, so layer 1 would take layers 10 to 19 with it.
    skip_list += [rf"{path}\." if path[-1].isdigit() else path for path in tower_paths(model.skeleton)]
    for label, reason in reasons.items():
        if not reason and bitsandbytes_skips(model.skeleton, label, skip_list):
            reasons[label] = "transformers keeps those modules out of bitsandbytes"
    return reasons, skip_list


def _nf4_piece(model: TrainedModel, matrix: MatrixSpec, key: str) -> Piece:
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


def _why_unquantized(matrix: MatrixSpec, candidates: list[str], as_parameters: set[str]) -> str | None:
    if not matrix.quantized:
        return "they were left in 16 bits"
    if matrix.experts is not None:
        return "bitsandbytes has no layer for stacked MoE experts"
    if matrix.label not in candidates:
        return "transformers does not convert this model's custom linear class to bitsandbytes"
    if matrix.name in as_parameters:
        return "in an MoE model PEFT adapts them through `target_parameters`, which cannot be 4-bit"
    if matrix.block_size != _BLOCK_SIZE or matrix.columns % _BLOCK_SIZE:
        return f"their in_features is not a whole number of blocks of {_BLOCK_SIZE}"
    if matrix.rows % _CPU_ROW_MULTIPLE:
        return f"their out_features is not a multiple of {_CPU_ROW_MULTIPLE}, which bitsandbytes needs on some CPUs"
    return None


def _dtype_text(model: TrainedModel) -> str:
    return str(model.dtype).removeprefix("torch.")
