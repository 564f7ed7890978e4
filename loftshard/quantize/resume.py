"""Resume state: the finished layers in the work folder, so that a killed job goes on from the next one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loftshard.base.atomic import atomic_file, empty_folder
from loftshard.format.layout import LayerSpec
from loftshard.format.manifest import FileSpec, ParameterSpec, parameter_from_json
from loftshard.format.matrix import flatten_lora, flatten_packed, view_lora, view_matrix
from loftshard.format.safetensors_io import TensorFile, file_sha256
from loftshard.format.writer import describe_parameter, write_tensors
from loftshard.quantize.solver.matrix import Errors, QuantizedMatrix

_ERROR_KEYS = ("fitted", "plain", "unreached")  # how a layer's record spells the fields of `Errors`


@dataclass(frozen=True)
class LayerRecord:
    file: FileSpec
    parameters: tuple[ParameterSpec, ...]
    errors: tuple[Errors, ...]


class ResumeState:
    """A layer is finished once its record exists. The record is written last, and appears whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def claim(self, fingerprint: str) -> None:
        """Keep what is here only if the same job left it."""
        self.folder.mkdir(exist_ok=True)
        if self.read("job") != fingerprint:
            (self.folder / "job.journal").unlink(missing_ok=True)
            empty_folder(self.folder)
            self.write("job", fingerprint)

    def write(self, key: str, value: Any) -> None:
        with atomic_file(self.folder / f"{key}.journal") as temporary:
            temporary.write_text(json.dumps(value), encoding="utf-8")

    def read(self, key: str) -> Any:
        try:
            return json.loads((self.folder / f"{key}.journal").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def finished(self, count: int) -> set[int]:
        """Of the first `count` layers, those whose files are here and sound."""
        files = {index: self.record(index).file for index in range(count) if self.read(_stem(index))}
        return {
            index
            for index, file in files.items()
            if (self.folder / file.name).is_file() and file_sha256(self.folder / file.name) == file.sha256
        }

    def save(
        self,
        index: int,
        layer: LayerSpec,
        matrices: Sequence[QuantizedMatrix],
        ordinary: Mapping[str, Tensor],
    ) -> None:
        tensors = {layer.packed_name: flatten_packed(layer, [matrix.packed for matrix in matrices])}
        if layer.lora_elements:
            tensors[layer.lora_name] = flatten_lora(layer, [matrix.factors for matrix in matrices])
        tensors |= {name: tensor.to(torch.bfloat16) for name, tensor in ordinary.items()}
        record = LayerRecord(
            write_tensors(self.folder / f"{_stem(index)}.safetensors", tensors),
            tuple(describe_parameter(name, tensor) for name, tensor in tensors.items()),
            tuple(matrix.errors for matrix in matrices),
        )
        errors = [dict(zip(_ERROR_KEYS, astuple(each), strict=True)) for each in record.errors]
        self.write(_stem(index), {**asdict(record), "errors": errors})

    def record(self, index: int) -> LayerRecord:
        entry = self.read(_stem(index))
        return LayerRecord(
            FileSpec(**entry["file"]),
            tuple(parameter_from_json(parameter) for parameter in entry["parameters"]),
            tuple(Errors(*(errors[key] for key in _ERROR_KEYS)) for errors in entry["errors"]),
        )

    def load(self, index: int, layer: LayerSpec) -> list[QuantizedMatrix]:
        record = self.record(index)
        file = TensorFile(self.folder / record.file.name, "Run again.")
        packed = file.read(layer.packed_name)
        lora = file.read(layer.lora_name) if layer.lora_elements else torch.empty(0)
        matrices = []
        for spec, errors in zip(layer.matrices, record.errors, strict=True):
            factors = None
            if spec.lora_rank:
                a, b = view_lora(lora, spec)
                factors = a.view(-1, spec.lora_rank, spec.columns), b.view(-1, spec.rows, spec.lora_rank)
            matrices.append(QuantizedMatrix(view_matrix(packed, spec), factors, errors))
        return matrices


def _stem(index: int) -> str:
    return f"layer-{index:05d}"
