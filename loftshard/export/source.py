"""For `--base original`: find the source model, and make sure that it is the one that was quantized.

ΔW fits only that model, and on any other it would give a wrong result with no error.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from loftshard.base.console import Progress
from loftshard.base.errors import UserError
from loftshard.base.hub import is_hub_id
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.export.settings import ExportSettings
from loftshard.export.weights import TrainedModel
from loftshard.format.layout import MatrixSpec
from loftshard.format.manifest import Manifest
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.hf.weights import Checkpoint
from loftshard.quantize.resume import SOURCE_MATRICES, bf16_digest, json_digest
from loftshard.quantize.settings import NO_CALIBRATION, SYNTHETIC
from loftshard.quantize.solver.matrix import as_batch

_LEAST_COSINE = 0.3  # Unrelated matrices have about 0, and a 2-bit fit about 0.9.
_ROUNDING = 3e-3  # more than stage one leaves in B₀A₀, even with TF32


def hub_id(manifest: Manifest) -> str | None:
    """The source's id, if it came from the hub. Only then does it have a revision."""
    return manifest.source.name if manifest.source.revision else None


def is_on_hub(name: str) -> bool:
    """Whether a name is a hub id, and no path here."""
    return is_hub_id(name) and not Path(name).parent.is_dir()


def find_source(model: TrainedModel, settings: ExportSettings) -> tuple[str, str | None] | None:
    """The source's absolute folder, or its hub id and commit. None if its folder is gone."""
    found = _search(model, settings)
    if found and settings.out and Path(found[0]) == settings.out.resolve():  # It may be an earlier export.
        raise UserError(f"{settings.out} is the source model, which this export needs. Choose another --out.")
    return found


def _search(model: TrainedModel, settings: ExportSettings) -> tuple[str, str | None] | None:
    source = model.manifest.source
    name = source.name if settings.model is None else settings.model
    if name == hub_id(model.manifest):
        return name, source.revision
    if settings.model is not None:
        folder = Path(name).expanduser()
        return str(folder.resolve()) if name and folder.is_dir() else name, None
    # The manifest has the path as it was typed, most likely in a folder above the shards or the run.
    origins = [Path.cwd(), *model.shards.path.resolve().parents]
    origins += settings.run.resolve().parents if settings.run else []
    folders = (origin / Path(name).expanduser() for origin in origins)
    return next(((str(f.resolve()), None) for f in folders if (f / "config.json").is_file()), None)


def original_weights(model: TrainedModel, settings: ExportSettings, quick: bool = False) -> Checkpoint | None:
    """The source's weights, checked. None after full fine-tuning, which leaves no matrix of the source.

    A `quick` check reads only the first layer's matrices.
    """
    manifest = model.manifest
    if all(layer.packed_name in model.weights.trained for layer in manifest.layers):
        return None
    found = find_source(model, settings)
    if found is None:
        raise UserError(
            f"{settings.shards} was made from the folder {manifest.source.name}, which is no longer there. This "
            "export needs its weights: give --model its new path, or its Hugging Face id."
        )
    source = SourceModel(locate(*found, settings.trust_remote_code), settings.trust_remote_code)
    if manifest.added_tokens:
        tokenizer = load_tokenizer(source.location.folder, settings.trust_remote_code)
        source.add_tokens(tokenizer, list(manifest.added_tokens))
    if difference := _other_shape(model, source) or _other_weights(model, source.checkpoint, quick):
        revision = f" at revision {manifest.source.revision}" if manifest.source.revision else ""
        raise UserError(
            f"{found[0]} is not the model that {settings.shards} was made from: {difference}. Give --model the "
            f"weights of {manifest.source.name}{revision}, as `prep loftq` read them."
        )
    return source.checkpoint


def _other_shape(model: TrainedModel, source: SourceModel) -> str | None:
    """From the config alone, before any weights are fetched."""
    kind, expected = source.identity.model_type, model.manifest.source.model_type
    if kind != expected:
        return f"its type is {kind}, not {expected}"
    ours = {(m.name, m.experts, m.rows, m.columns) for m in model.manifest.matrices}
    theirs = {(m.name, m.experts, m.rows, m.columns) for x in source.structure.layers for m in x.matrices}
    if differing := ours ^ theirs:
        return f"its config gives other layers or sizes, as in {min(name for name, *_ in differing)}"
    return None


def _other_weights(model: TrainedModel, checkpoint: Checkpoint, quick: bool) -> str | None:
    """The shards hold all but the matrices as they were. Of those, any but an older folder has a digest."""
    for parameter in model.manifest.ordinary_parameters:
        ours = model.shards.read(parameter.name)
        if parameter.name not in checkpoint or not torch.equal(
            checkpoint.read(parameter.name).to(ours), ours
        ):
            return f"it has other values in {parameter.name}"
    matrices, recorded = model.manifest.matrices, model.manifest.settings.get(SOURCE_MATRICES)
    if quick:
        matrices, recorded = list(model.manifest.layers[0].matrices), None
    if recorded:
        with Progress("Checking the source", len(matrices), "weight") as progress:
            digests = {
                spec.name: bf16_digest(checkpoint.read(spec.name)) for spec in progress.track(matrices)
            }
        if json_digest(digests) == recorded:
            return None
    unfit = _first_unfit(model, checkpoint, matrices) or (recorded and "its matrices")
    return unfit and f"it has other values in {unfit}"


def _first_unfit(model: TrainedModel, checkpoint: Checkpoint, matrices: Sequence[MatrixSpec]) -> str | None:
    """A matrix that Q + sB₀A₀ cannot have been fitted to.

    sB₀A₀ is a projection of W − Q, so the error that remains is orthogonal to B₀, and the least change to W
    shows. With error propagation the fit aimed only near W, except in the very first matrices to run.
    """
    calibration, fewest_bits = (
        model.manifest.settings.get("calibration"),
        min(m.bits for m in model.manifest.matrices),
    )
    exact = calibration == NO_CALIBRATION or (calibration == SYNTHETIC and fewest_bits >= 4)
    first_layer, off_target = model.manifest.layers[0].matrices, set()
    with Progress("Comparing the source with Q", len(matrices), "weight") as progress:
        for spec in progress.track(matrices):
            cosine, is_projection = _fit(model, spec, checkpoint.read(spec.name))
            if not is_projection:
                off_target.add(spec)
            if cosine < _LEAST_COSINE or (not is_projection and (exact or not spec.quantized)):
                return spec.name
            if off_target.issuperset(first_layer):
                return first_layer[0].name
    return None


def _fit(model: TrainedModel, spec: MatrixSpec, stored: Tensor) -> tuple[float, bool]:
    """The least cosine between an expert's W and its Q + sB₀A₀, and whether each was fitted to just that W."""
    cosine, is_projection = 1.0, True
    for expert in range(spec.experts or 1):
        weight = as_batch(stored, spec, range(expert, expert + 1), torch.device("cpu"))[0]
        fitted = model.dequantized(spec, slice(expert * spec.rows, (expert + 1) * spec.rows), initial=True)
        if not spec.quantized:
            is_projection &= torch.equal(weight.bfloat16().float(), fitted)
        elif spec.lora_rank:
            a, b = (factor[expert] if spec.experts else factor for factor in model.lora(spec, initial=True))
            directions = normalize(b, dim=0, eps=1e-30).T
            held = spec.lora_scale * directions @ b @ a
            is_projection &= bool((directions @ (weight - fitted) - held).norm() <= _ROUNDING * held.norm())
            fitted.addmm_(b, a, alpha=spec.lora_scale)
        if lengths := float(weight.norm() * fitted.norm()):
            cosine = min(cosine, float(fitted.mul_(weight).sum()) / lengths)
    return cosine, is_projection
