"""`train export`: plan every tensor, check the disk space, then stream the tensors to disk."""

from contextlib import ExitStack
from pathlib import Path

from loftshard.base.console import Progress, note, size_text, warn
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.export.destination import check_export_folder, export_work_folder, exporting
from loftshard.export.formats.adapter import AdapterFormat
from loftshard.export.formats.base import ExportFormat
from loftshard.export.formats.bitsandbytes import BitsandbytesFormat
from loftshard.export.formats.compressed_tensors import CompressedTensorsFormat
from loftshard.export.formats.gguf.format import GgufFormat
from loftshard.export.formats.merged import MergedFormat
from loftshard.export.formats.peft import AdapterWithBaseFormat
from loftshard.export.job import check_earlier, describe_job, source_in_the_way
from loftshard.export.model_card import model_card
from loftshard.export.settings import (
    BNB,
    COMPRESSED_TENSORS,
    GGUF,
    MERGED,
    ORIGINAL,
    PEFT,
    QUANTIZED,
    ExportSettings,
)
from loftshard.export.weights import TrainedModel
from loftshard.format.hub import open_folder
from loftshard.format.manifest import MODEL
from loftshard.format.publish import check_disk_space
from loftshard.run.folder import Run

# By --format and --base.
FORMATS: dict[tuple[str, str], type[ExportFormat]] = {
    (MERGED, ORIGINAL): MergedFormat,
    (MERGED, QUANTIZED): MergedFormat,
    (PEFT, ORIGINAL): AdapterFormat,
    (PEFT, QUANTIZED): AdapterWithBaseFormat,
    (BNB, QUANTIZED): BitsandbytesFormat,
    (GGUF, ORIGINAL): GgufFormat,
    (GGUF, QUANTIZED): GgufFormat,
    (COMPRESSED_TENSORS, ORIGINAL): CompressedTensorsFormat,
}


@explain_os_errors()
def export(settings: ExportSettings) -> Path:
    """Write `settings.out`, and return it."""
    out, format_class = settings.out, FORMATS[settings.format, settings.chosen_base]
    assert out is not None
    shards = open_folder(settings.shards)
    earlier = check_export_folder(out)
    format_class.check(shards, settings)
    run = Run(settings.run) if settings.run else None
    weights = run.find_weights(settings.step) if run else None
    version = _version(weights)
    model = TrainedModel(shards, run, settings.dtype, settings.trust_remote_code, settings.step)
    job = describe_job(model, settings)
    if earlier is not None:
        check_earlier(model, settings, job, earlier)
    plan = format_class(model, settings)

    # The tokenizer may be written twice.
    files = 2 * sum(file.size for file in shards.manifest.files_with(MODEL))
    needed = plan.size_bytes + files + (plan.low_bit.size_bytes if plan.low_bit else 0)
    check_disk_space(out, needed, export_work_folder(out))
    if settings.on_original and (source := plan.find_source()):
        files_read = [source.location.folder / "config.json", *source.weight_files]
        if any(path.resolve().is_relative_to(out.resolve()) for path in files_read):
            raise source_in_the_way(out, settings)
    state = (
        f"{settings.run} at step {model.weights.step}" if settings.run else "the untrained model (no --run)"
    )
    on = f"on the {settings.chosen_base} weights"
    note(f"Exporting {state}, {on}, as {settings.format} to {out}: {size_text(plan.size_bytes)}.")
    for warning in plan.warnings:
        warn(warning)

    with exporting(out, job, earlier) as work, ExitStack() as stack:
        if plan.low_bit:
            stack.enter_context(plan.low_bit.quantized(work))
        with Progress("Exporting", plan.size_bytes, "B") as progress:
            plan.write(work, progress.update)
        for remark in plan.files.remarks:
            note(remark)
        (work / "README.md").write_text(model_card(plan), encoding="utf-8")
        if _version(weights) != version:
            raise UserError(f"{settings.run} was saved again during the export. Export it again.")
    return out


def _version(weights: Path | None) -> tuple[int, int] | None:
    """Changes when training replaces the adapter, after which an export would mix two steps."""
    if weights is None or not weights.is_file():
        return None
    status = weights.stat()
    return status.st_ino, status.st_mtime_ns
