"""What makes two exports the same job: one run, in one format. It is stored in the export, and holds no path."""

from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.base.overwriting import needed_input, other_job
from loftshard.export.destination import Job
from loftshard.export.settings import GGUF, ExportSettings
from loftshard.export.source import is_source
from loftshard.export.weights import TrainedModel
from loftshard.format.checksummed import stored_checksum
from loftshard.quantize.fingerprint import json_digest
from loftshard.run.folder import Run
from loftshard.run.logs import METRICS_NAME, read_log


def describe_job(model: TrainedModel, settings: ExportSettings) -> Job:
    weights = model.run.find_weights(settings.step) if model.run else None
    quant = f" --quant {settings.gguf_quant}" if settings.format == GGUF else ""
    return {
        "model_id": model.manifest.model_id,
        "format": f"--format {settings.format}{quant} --base {settings.chosen_base}",
        "step": model.weights.step,
        "weights": weights and stored_checksum(weights),
        "history": _history(model.run, model.weights.step),
    }


def check_earlier(model: TrainedModel, settings: ExportSettings, job: Job, earlier: Job) -> None:
    """Refuse to replace the shards' source and, with no --overwrite, an export that this run cannot make again."""
    out = settings.out
    assert out is not None
    if not settings.overwrite and (held := _difference(model.run, job, earlier)):
        raise other_job(out, held)
    if earlier.get("model_id") != job["model_id"]:
        folders = (config.parent for config in sorted(out.rglob("config.json")))
        if any(is_source(model.shards, folder, settings.trust_remote_code) for folder in folders):
            raise source_in_the_way(out, settings)


def source_in_the_way(out: Path, settings: ExportSettings) -> UserError:
    return needed_input(out, f"the source model of {settings.shards}")


def _difference(run: Run | None, job: Job, earlier: Job) -> str | None:
    step = earlier.get("step")
    if not isinstance(step, int):
        return "an export that does not say which run it is from"
    if earlier.get("model_id") != job["model_id"]:
        return "an export of another model"
    if earlier.get("weights") != job["weights"]:
        if not earlier.get("weights"):
            return "an export of the untrained model"
        if run is None:
            return "an export of a run, and this one has no --run"
        if not earlier.get("history") or earlier["history"] != _history(run, step):
            return "an export of another run"
        if not _keeps(run, step):
            return f"step {step} of this run, which the run has not kept"
    return None if earlier.get("format") == job["format"] else f"an export with {earlier.get('format')}"


def _history(run: Run | None, step: int) -> str | None:
    """A digest of the run's log up to a step. It outlasts resuming, and differs between runs."""
    rows = [row for number, row in read_log(run.path / METRICS_NAME).items() if number <= step] if run else []
    return json_digest({"rows": rows}) if rows else None


def _keeps(run: Run, step: int) -> bool:
    try:
        return run.find_weights(step) is not None
    except UserError:
        return False
