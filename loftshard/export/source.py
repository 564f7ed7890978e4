"""For `--base original`: find the source model, and make sure that it is the one that was quantized.

ΔW fits only that model, and on any other it would give a wrong result with no error.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from loftshard.base.console import Progress
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.export.weights import TrainedModel, dequantized_rows
from loftshard.format.layout import MatrixSpec
from loftshard.format.local_paths import hinted_folders
from loftshard.format.manifest import Manifest
from loftshard.format.matrix import view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import file_sha256
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.hf.weights import Checkpoint
from loftshard.quantize.fingerprint import SOURCE_MATRICES, bf16_digest, json_digest
from loftshard.quantize.settings import NO_CALIBRATION, SYNTHETIC
from loftshard.quantize.solver.matrix import as_batch

_LEAST_COSINE = 0.3  # Unrelated matrices have about 0, and a 2-bit fit about 0.9.
_ROUNDING = 3e-3  # more than stage one leaves in B₀A₀, even with TF32
_WAYS_ON = (
    "Give --model the source's folder or its Hugging Face id. Or use --base quantized, for the weights that the run "
    "was trained on, which need no source (in an export: as merged, peft or bnb)."
)
# Config keys that change nothing of what a model computes.
_INERT = (
    *("_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"),
    *("quantization_config", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
)


def hub_id(manifest: Manifest) -> str | None:
    """The source's id, if it came from the hub. Only then does it have a revision."""
    return manifest.source.name if manifest.source.revision else None


def model_name(manifest: Manifest) -> str:
    """What an export calls the model. A local folder's name is private."""
    return (hub_id(manifest) or manifest.source.model_type).rpartition("/")[2]


def use_original(model: TrainedModel, name: str | None, trust_remote_code: bool) -> SourceModel | None:
    """Make the source's weights the model's base. None after full fine-tuning, which leaves no matrix of them."""
    if all(layer.packed_name in model.weights.trained for layer in model.manifest.layers):
        return None
    source = open_source(model.shards, name, model.run.path if model.run else None, trust_remote_code)
    model.original = source.checkpoint
    return source


def open_source(
    shards: ModelFolder, model: str | None, run: Path | None, trust_remote_code: bool, quick: bool = False
) -> SourceModel:
    """The model that the shards were made from, checked. `model` is the user's --model.

    A `quick` check reads only the first layer's matrices.
    """
    manifest, faults = shards.manifest, []
    for name, revision in _candidates(shards, model, run):
        try:
            return _checked(shards, name, revision, trust_remote_code, quick)
        except UserError as error:
            faults.append(str(error))
    if model is None and not manifest.source.revision:  # The folders were guesses, and may be unrelated.
        gone = f"{manifest.source.name}, which has changed or is no longer where `prep loftq` read it"
        faults.insert(0, f"{shards.path} was made from {gone}.")
    raise UserError(" ".join([*faults, _WAYS_ON]))


def is_source(shards: ModelFolder, folder: Path, trust_remote_code: bool) -> bool:
    try:
        return _has_same_code(shards, folder) and all(
            _checked(shards, str(folder), None, trust_remote_code, quick) for quick in (True, False)
        )
    except UserError:
        return False


def require_same_config(source: SourceModel, config: Any) -> None:
    """For an adapter, which will run under the source's config and not under the shards'."""
    ours, theirs = (dict(_flattened(each.to_dict())) for each in (config, source.config))
    if key := next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None):
        raise UserError(
            f"The config of {source.location.name} has changed: {key} is {theirs.get(key)}, and the adapter was "
            f"trained with {ours.get(key)}. Change it back, or use --format merged, which has the config of the shards."
        )


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if key not in _INERT:
            yield from (
                _flattened(value, f"{prefix}{key}.")
                if isinstance(value, dict)
                else [(f"{prefix}{key}", value)]
            )


def _candidates(shards: ModelFolder, model: str | None, run: Path | None) -> Iterator[tuple[str, str | None]]:
    """Each as an absolute folder, or as a hub id with its commit."""
    source = shards.manifest.source
    if source.revision and model in (None, source.name):
        yield source.name, source.revision
    elif model is not None:
        folder = Path(model).expanduser()
        yield str(folder.resolve()) if model and folder.is_dir() else model, None
    else:
        near = [Path.cwd(), shards.path, *filter(None, [run]), Path("~").expanduser()]
        folders = hinted_folders(shards.manifest, near)
        yield from ((str(folder), None) for folder in folders if _has_same_code(shards, folder))


def _has_same_code(shards: ModelFolder, folder: Path) -> bool:
    """--trust-remote-code is for the source's code, and not for that of another folder that is looked into."""

    def classes(model: Path) -> list[Any]:
        configs = (model / "config.json", model / "tokenizer_config.json")
        return [read_json(path).get("auto_map") if path.is_file() else None for path in configs]

    code = [
        file for file in shards.manifest.files if file.name.endswith(".py") and (folder / file.name).exists()
    ]
    try:
        same_files = all(file_sha256(folder / file.name) == file.sha256 for file in code)
        pairs = zip(classes(folder), classes(shards.path), strict=True)
        return same_files and all(theirs in (None, ours) for theirs, ours in pairs)
    except (UserError, OSError):
        return False


def _checked(
    shards: ModelFolder, name: str, revision: str | None, trust_remote_code: bool, quick: bool
) -> SourceModel:
    manifest = shards.manifest
    source = SourceModel(locate(name, revision, trust_remote_code), trust_remote_code)
    if manifest.added_tokens:
        tokenizer = load_tokenizer(source.location.folder, trust_remote_code)
        source.add_tokens(tokenizer, list(manifest.added_tokens))
    if difference := _other_shape(manifest, source) or _other_weights(shards, source.checkpoint, quick):
        at = f" ({manifest.source.name} at revision {manifest.source.revision})" if hub_id(manifest) else ""
        raise UserError(f"{name} is not the model that {shards.path} was made from{at}: {difference}.")
    return source


def _other_shape(manifest: Manifest, source: SourceModel) -> str | None:
    """From the config alone, before any weights are fetched."""
    kind, expected = source.identity.model_type, manifest.source.model_type
    if kind != expected:
        return f"its type is {kind}, not {expected}"
    ours = {(m.name, m.experts, m.rows, m.columns) for m in manifest.matrices}
    theirs = {(m.name, m.experts, m.rows, m.columns) for x in source.structure.layers for m in x.matrices}
    if differing := ours ^ theirs:
        return f"its config gives other layers or sizes, as in {min(name for name, *_ in differing)}"
    return None


def _other_weights(shards: ModelFolder, checkpoint: Checkpoint, quick: bool) -> str | None:
    """The shards hold all but the matrices as they were. Of those, any but an older folder has a digest."""
    manifest = shards.manifest
    for parameter in manifest.ordinary_parameters:
        ours = shards.read(parameter.name)
        if parameter.name not in checkpoint or not torch.equal(
            checkpoint.read(parameter.name).to(ours), ours
        ):
            return f"it has other values in {parameter.name}"
    matrices, recorded = manifest.matrices, manifest.settings.get(SOURCE_MATRICES)
    if quick:
        matrices, recorded = list(manifest.layers[0].matrices), None
    if recorded:
        with Progress("Checking the source", len(matrices), "weight") as progress:
            digests = {
                spec.name: bf16_digest(checkpoint.read(spec.name)) for spec in progress.track(matrices)
            }
        if json_digest(digests) == recorded:
            return None
    unfit = _first_unfit(shards, checkpoint, matrices) or (recorded and "its matrices")
    return unfit and f"it has other values in {unfit}"


def _first_unfit(shards: ModelFolder, checkpoint: Checkpoint, matrices: Sequence[MatrixSpec]) -> str | None:
    """A matrix that Q + sB₀A₀ cannot have been fitted to.

    sB₀A₀ is a projection of W − Q, so the error that remains is orthogonal to B₀, and the least change to W
    shows. With error propagation the fit aimed only near W, except in the very first matrices to run.
    """
    manifest = shards.manifest
    calibration, fewest_bits = manifest.settings.get("calibration"), min(m.bits for m in manifest.matrices)
    exact = calibration == NO_CALIBRATION or (calibration == SYNTHETIC and fewest_bits >= 4)
    first_layer, off_target = manifest.layers[0].matrices, set()
    with Progress("Comparing the source with Q", len(matrices), "weight") as progress:
        for layer in (layer for layer in manifest.layers if layer.matrices[0] in matrices):
            packed = shards.read(layer.packed_name)
            lora = shards.read(layer.lora_name) if layer.lora_elements else torch.empty(0)
            for spec in progress.track(layer.matrices):
                cosine, is_projection = _fit(spec, packed, lora, checkpoint.read(spec.name))
                if not is_projection:
                    off_target.add(spec)
                if cosine < _LEAST_COSINE or (not is_projection and (exact or not spec.quantized)):
                    return spec.name
                if off_target.issuperset(first_layer):
                    return first_layer[0].name
    return None


def _fit(spec: MatrixSpec, packed: Tensor, lora: Tensor, stored: Tensor) -> tuple[float, bool]:
    """The least cosine between an expert's W and its Q + sB₀A₀, and whether each was fitted to just that W."""
    cosine, is_projection, matrix = 1.0, True, view_matrix(packed, spec)
    for expert in range(spec.experts or 1):
        weight = as_batch(stored, spec, range(expert, expert + 1), torch.device("cpu"))[0]
        fitted = dequantized_rows(matrix, spec, slice(expert * spec.rows, (expert + 1) * spec.rows))
        if not spec.quantized:
            is_projection &= torch.equal(weight.bfloat16().float(), fitted)
        elif spec.lora_rank:
            a, b = (factor[expert] if spec.experts else factor for factor in view_lora(lora, spec))
            directions = normalize(b, dim=0, eps=1e-30).T
            held = spec.lora_scale * directions @ b @ a
            is_projection &= bool((directions @ (weight - fitted) - held).norm() <= _ROUNDING * held.norm())
            fitted.addmm_(b, a, alpha=spec.lora_scale)
        if lengths := float(weight.norm() * fitted.norm()):
            cosine = min(cosine, float(fitted.mul_(weight).sum()) / lengths)
    return cosine, is_projection
