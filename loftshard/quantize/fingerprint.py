"""What makes two runs of `prep loftq` the same job. Only the same job resumes, or is kept and not done again."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from loftshard.base.console import Progress
from loftshard.base.options import plain_values
from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.format.local_paths import PATH_HINT, calibration_kind, without_local_paths
from loftshard.format.manifest import ADDED_TOKENS, SOURCE_VOCAB_SIZE, Manifest
from loftshard.format.safetensors_io import file_sha256, tensor_bytes
from loftshard.hf.source import SourceModel
from loftshard.quantize.plan import is_routed_expert
from loftshard.quantize.settings import LoftqSettings, experts_rank

METHOD_VERSION = 3  # Raise it with any change that gives other bytes from the same settings.
# The keys of the manifest's settings that are no options.
FINGERPRINT, SOURCE, SOURCE_MATRICES = "fingerprint", "source_sha256", "source_matrices_sha256"
_RESULTS = (FINGERPRINT, SOURCE, SOURCE_MATRICES, PATH_HINT, ADDED_TOKENS, SOURCE_VOCAB_SIZE)
# The options that decide the bytes. Those that say where the model and the data are count by what they lead to.
_OPTIONS = (
    *("bits", "rank", "alpha", "iters", "calibration", "calibration_tokens"),
    *("target_modules", "scales", "seed", "add_tokens"),
)
_MOST_READERS = 8
_ELEMENTS_IN_FLIGHT = 2**30


def recorded_settings(settings: LoftqSettings, layers: Sequence[LayerSpec]) -> dict[str, Any]:
    """The settings as the manifest keeps them."""
    values = plain_values(settings) | {"calibration": calibration_kind(settings.calibration)}
    recorded = {name: values[name] for name in _OPTIONS} | {
        "rules": [asdict(rule) for rule in settings.rules]
    }
    own = experts_rank(settings.rank, settings.expert_rank)
    if own != settings.rank and any(is_routed_expert(m.name, m.experts) for x in layers for m in x.matrices):
        recorded["expert_rank"] = own
    return recorded


def plain_difference(old: Manifest, settings: LoftqSettings, layers: Sequence[LayerSpec]) -> str | None:
    """How a folder differs from this job, as far as that shows before any weights are downloaded."""

    def sizes(matrices: Iterable[MatrixSpec]) -> list[Any]:
        return [(matrix.name, matrix.shape, matrix.lora_rank) for matrix in matrices]

    stored = {"expert_rank": old.settings.get("rank")} | without_local_paths(old).settings
    for name, value in recorded_settings(settings, layers).items():
        if (theirs := stored.get(name)) != value and (theirs or value):
            flag = name if name == "rules" else f"--{name.replace('_', '-')}"
            shown = f"{theirs:g}" if isinstance(theirs, float) else theirs
            return (
                f"with other {flag}" if theirs is None or isinstance(theirs, list) else f"with {flag} {shown}"
            )
    if sizes(old.matrices) != sizes(matrix for layer in layers for matrix in layer.matrices):
        return "with other sizes or LoRA ranks"
    return None


class Inputs:
    """Hashes of all that a job reads. Making them reads every weight once, which also finds a NaN early."""

    def __init__(self, source: SourceModel, tokens: list[Any]) -> None:
        checkpoint, location, weights = source.checkpoint, source.location, _weight_digests(source)
        self._document: dict[str, Any] = {
            "method": METHOD_VERSION,
            "weights": [own for own, _ in weights.values()],
            "files": {name: file_sha256(location.folder / name) for name in location.model_files},
            "tokens": tokens,
        }
        if checkpoint.carried:
            self._document["carried"] = {
                key: hashlib.sha256(tensor_bytes(stored.read())).hexdigest()
                for key, stored in checkpoint.carried.items()
            }
        self.source = json_digest({**self._document, "method": None, "tokens": None})  # its weights and files
        matrices = (matrix.name for layer in source.structure.layers for matrix in layer.matrices)
        self._matrices = json_digest({name: weights[name][1] for name in matrices})

    def hashes(self, settings: Mapping[str, Any], device_type: str) -> dict[str, str]:
        """For the manifest's settings: hashes of the job, of the source, and of its matrices."""
        job = self._document | {"settings": settings, "device": device_type}
        return {FINGERPRINT: json_digest(job), SOURCE: self.source, SOURCE_MATRICES: self._matrices}

    def gave(self, old: Manifest, device_type: str) -> bool:
        """Whether a folder was made from these inputs, on any kind of device."""
        settings = {name: value for name, value in old.settings.items() if name not in _RESULTS}
        prints = [self.hashes(settings, device)[FINGERPRINT] for device in {device_type, "cuda", "cpu"}]
        return old.settings.get(FINGERPRINT) in prints


def _weight_digests(source: SourceModel) -> dict[str, tuple[str, str]]:
    """Of each tensor as it is stored, and in bf16."""
    checkpoint = source.checkpoint
    names = [name for name, _ in source.meta_model.named_parameters()]
    names += [name for name in source.structure.buffers if name in checkpoint]

    def digests(name: str) -> tuple[str, str]:
        tensor = checkpoint.read(name)
        own = hashlib.sha256(tensor_bytes(tensor)).hexdigest()
        return own, own if tensor.dtype == torch.bfloat16 else bf16_digest(tensor)

    largest = max(m.rows * m.columns * (m.experts or 1) for x in source.structure.layers for m in x.matrices)
    pool = ThreadPoolExecutor(
        max(1, min(_MOST_READERS, torch.get_num_threads(), _ELEMENTS_IN_FLIGHT // largest))
    )
    try:
        with Progress("Checking the weights", len(names), "tensor") as progress:
            return dict(zip(names, progress.track(pool.map(digests, names)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def bf16_digest(tensor: Tensor) -> str:
    """The same for a model's bf16 and float32 copies."""
    return hashlib.sha256(tensor_bytes(tensor.bfloat16())).hexdigest()


def json_digest(document: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
