"""`manifest.json`: all that is needed to read a stage-one folder or a shard folder."""

import hashlib
import json
import math
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from loftshard.base.documents import read_json
from loftshard.base.errors import FormatError
from loftshard.format.codebook import Codebook
from loftshard.format.layout import BIT_WIDTHS, SCALE_FORMATS, LayerSpec, MatrixSpec

MANIFEST_NAME = "manifest.json"
BUFFERS_NAME = "buffers.safetensors"
CARRIED_NAME = "carried.safetensors"
FORMAT_NAME = "loftshard"
FORMAT_VERSIONS = (1, 2)
STAGE_ONE, SHARDS = "stage-one", "shards"
ADDED_TOKENS, SOURCE_VOCAB_SIZE = "added_tokens", "source_vocab_size"  # in `settings`, after --add-tokens
# A file's role.
WEIGHTS = "weights"
MODEL = "model"  # config, tokenizer, processor and buffers
CARRIED = "carried"  # the source's tensors outside the language model, for exports and for images
REPORT = "report"  # stays in stage one

# The fields that format version 1 stores for each record. Never edit these: `model_id` hashes the matrices,
# layers and parameters, so one more key would make every stored folder read as damaged. A field that is added
# to a dataclass needs a default, and is stored and hashed only where its value differs from that default.
_V1_SOURCE = ("name", "revision", "model_type")
_V1_FILE = ("name", "role", "size", "sha256")
_V1_PARAMETER = ("name", "shape", "dtype", "sha256", "aliases")
_V1_LAYER = ("name", "matrices", "packed_bytes", "lora_elements")
_V1_MATRIX = (
    "name",
    "rows",
    "columns",
    "bits",
    "codebook",
    "lora_rank",
    "lora_scale",
    "experts",
    "transposed",
    "block_size",
    "scale_format",
    "codes_offset",
    "block_scales_offset",
    "row_scales_offset",
    "lora_a_offset",
    "lora_b_offset",
)


@dataclass(frozen=True)
class SourceIdentity:
    name: str  # the hub id or folder, as the user gave it
    revision: str | None  # the hub's commit
    model_type: str
    quantization: str | None = None  # the low-precision format that it was published in, such as "FP8"


@dataclass(frozen=True)
class ParameterSpec:
    """One ZeRO-3 parameter: a layer's `packed` or `lora`, or an ordinary one such as a norm."""

    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    sha256: str  # of the whole parameter's bytes, so the same at any world size
    aliases: tuple[str, ...] = ()  # other names tied to it

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class FileSpec:
    name: str
    role: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    kind: str  # STAGE_ONE or SHARDS
    world_size: int | None  # None in stage one
    source: SourceIdentity
    settings: dict[str, Any]  # how stage one was run; for people, never needed to decode
    layers: tuple[LayerSpec, ...]
    parameters: tuple[ParameterSpec, ...]
    files: tuple[FileSpec, ...]
    format_version: int = FORMAT_VERSIONS[-1]  # Shards keep that of the folder that they are packed from.

    @cached_property
    def model_id(self) -> str:
        """A hash of the weights, config and tokenizer, the same at any world size. Rank files and runs store it."""
        files = {file.name: file.sha256 for file in self.files_with(MODEL, CARRIED)}
        document = {**_weights_document(self), "files": files}
        return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()

    @property
    def added_tokens(self) -> dict[str, int]:
        """The id of each token that `--add-tokens` added to the source's."""
        return self.settings.get(ADDED_TOKENS, {})

    @property
    def matrices(self) -> list[MatrixSpec]:
        return [matrix for layer in self.layers for matrix in layer.matrices]

    @property
    def ordinary_parameters(self) -> list[ParameterSpec]:
        """The parameters that are stored as transformers has them: embeddings, head, norms, biases, routers."""
        flat = {name for layer in self.layers for name in (layer.packed_name, layer.lora_name)}
        return [parameter for parameter in self.parameters if parameter.name not in flat]

    @cached_property
    def parameter_by_name(self) -> dict[str, ParameterSpec]:
        return {name: spec for spec in self.parameters for name in (spec.name, *spec.aliases)}

    @cached_property
    def file_by_name(self) -> dict[str, FileSpec]:
        return {file.name: file for file in self.files}

    def files_with(self, *roles: str) -> list[FileSpec]:
        return [file for file in self.files if file.role in roles]


def _to_json(record: Any, v1_fields: tuple[str, ...]) -> dict[str, Any]:
    """A dataclass's version 1 fields, and each newer field that is not at its default."""
    entry = {}
    for field in fields(record):
        value = getattr(record, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name in v1_fields or value != default:
            entry[field.name] = value
    return entry


def _layer_to_json(layer: LayerSpec) -> dict[str, Any]:
    """A layer's entry in the manifest, where a codebook is a name in the `codebooks` table."""
    matrices = [
        {**_to_json(matrix, _V1_MATRIX), "codebook": matrix.codebook and matrix.codebook.name}
        for matrix in layer.matrices
    ]
    return {**_to_json(layer, _V1_LAYER), "matrices": matrices}


def _layer_from_json(entry: dict[str, Any], codebooks: dict[str, Codebook]) -> LayerSpec:
    matrices = tuple(
        MatrixSpec(**{**matrix, "codebook": matrix["codebook"] and codebooks[matrix["codebook"]]})
        for matrix in entry["matrices"]
    )
    return LayerSpec(**{**entry, "matrices": matrices})


def parameter_from_json(entry: dict[str, Any]) -> ParameterSpec:
    return ParameterSpec(**{**entry, "shape": tuple(entry["shape"]), "aliases": tuple(entry["aliases"])})


def _weights_document(manifest: Manifest) -> dict[str, Any]:
    """The part of the manifest that describes the weights, and that `model_id` hashes."""
    return {
        "codebooks": {m.codebook.name: m.codebook.values for m in manifest.matrices if m.codebook},
        "layers": [_layer_to_json(layer) for layer in manifest.layers],
        "parameters": [_to_json(parameter, _V1_PARAMETER) for parameter in manifest.parameters],
    }


def write_manifest(folder: Path, manifest: Manifest) -> None:
    document = {
        "format": FORMAT_NAME,
        "format_version": manifest.format_version,
        "kind": manifest.kind,
        "world_size": manifest.world_size,
        "model_id": manifest.model_id,
        "source": _to_json(manifest.source, _V1_SOURCE),
        "settings": manifest.settings,
        "files": [_to_json(file, _V1_FILE) for file in manifest.files],
        **_weights_document(manifest),
    }
    (folder / MANIFEST_NAME).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    remedy = "Copy it again, or make the folder again with `prep`."
    document = read_json(path, remedy)
    if document.get("format") != FORMAT_NAME:
        raise FormatError(f"{path} is not a loftshard manifest. Give a folder that `prep` wrote.")
    version = document.get("format_version")
    if version not in FORMAT_VERSIONS:
        raise FormatError(
            f"{path} has format version {version}, and this loftshard reads up to version {FORMAT_VERSIONS[-1]}. "
            "Upgrade loftshard."
        )
    try:
        manifest = _parse(document)
        _check(manifest, document["model_id"])
    except KeyError as error:
        raise FormatError(f"{path} is damaged: {error} is missing. {remedy}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"{path} is damaged: {error}. {remedy}") from None
    return manifest


def _parse(document: dict[str, Any]) -> Manifest:
    codebooks = {name: Codebook(name, tuple(values)) for name, values in document["codebooks"].items()}
    return Manifest(
        kind=document["kind"],
        world_size=document["world_size"],
        source=SourceIdentity(**document["source"]),
        settings=dict(document["settings"]),
        layers=tuple(_layer_from_json(entry, codebooks) for entry in document["layers"]),
        parameters=tuple(parameter_from_json(entry) for entry in document["parameters"]),
        files=tuple(FileSpec(**entry) for entry in document["files"]),
        format_version=document["format_version"],
    )


def _check(manifest: Manifest, stored_id: str) -> None:
    if manifest.kind not in (STAGE_ONE, SHARDS):
        raise ValueError(f"its kind is {manifest.kind!r}")
    if manifest.kind == SHARDS and manifest.world_size != len(manifest.files_with(WEIGHTS)):
        raise ValueError("its world_size is not the number of its rank files")
    for file in manifest.files:
        parts = PurePosixPath(file.name)
        if parts.is_absolute() or ".." in parts.parts or not parts.parts:
            raise ValueError(f"the file {file.name!r} lies outside the folder")
    if manifest.model_id != stored_id:
        raise ValueError("its layers, parameters and files do not match its model_id")
    # Kernels trust these offsets, and one past the end would read other memory.
    for layer in manifest.layers:
        if manifest.parameter_by_name[layer.packed_name].elements * 2 != layer.packed_bytes:
            raise ValueError(f"{layer.packed_name} is not the size of its layer")
        for matrix in layer.matrices:
            if not _in_bounds(matrix, layer):
                raise ValueError(f"{matrix.name} is out of its layer's bounds")


def _in_bounds(matrix: MatrixSpec, layer: LayerSpec) -> bool:
    segments = (
        (matrix.codes_offset, matrix.codes_bytes, layer.packed_bytes),
        (matrix.block_scales_offset, matrix.block_scales_bytes, layer.packed_bytes),
        (matrix.row_scales_offset, matrix.row_scales_bytes, layer.packed_bytes),
        (matrix.lora_a_offset, matrix.lora_a_elements, layer.lora_elements),
        (matrix.lora_b_offset, matrix.lora_b_elements, layer.lora_elements),
    )
    levels = len(matrix.codebook.values) if matrix.codebook else 2**16
    return (
        matrix.bits in BIT_WIDTHS
        and levels == 2**matrix.bits
        and matrix.scale_format in SCALE_FORMATS
        and all(0 <= offset <= offset + size <= end for offset, size, end in segments)
    )
