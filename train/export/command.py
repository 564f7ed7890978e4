"""`train export`: plan every tensor, check that the plan fits, then stream it to the disk."""

from pathlib import Path

from tqdm import tqdm

from prep.console import note, size_text, warn
from prep.errors import UserError, explain_os_errors
from prep.format.manifest import MODEL
from prep.format.publish import check_disk_space
from prep.format.reader import ModelFolder
from train.export.destination import check_export_folder, exporting
from train.export.formats import peft
from train.export.formats.bitsandbytes import plan_nf4, require_nf4
from train.export.formats.merged import model_pieces
from train.export.model_card import model_card
from train.export.model_files import place_adapter_tokenizer, write_model_files
from train.export.settings import BNB, MERGED, ExportSettings
from train.export.stream import write_file, write_json, write_model
from train.export.weights import TrainedModel
from train.run.adapter import ADAPTER_NAME


@explain_os_errors()
def export(settings: ExportSettings) -> Path:
    """Write `settings.out`, and return it."""
    out, merged = settings.out, settings.format == MERGED
    assert out is not None
    shards = ModelFolder(settings.shards)
    check_export_folder(out)
    if settings.format == BNB:
        require_nf4(shards)
    if not merged:
        peft.require_adapters(shards, settings.format)
    run_version = _run_version(settings.run)
    model = TrainedModel(shards, settings.run, settings.dtype, settings.trust_remote_code)

    nf4 = plan_nf4(model) if settings.format == BNB else None
    weights = model_pieces(model, merged, nf4.packed if nf4 else ())
    factors = [] if merged else peft.adapter_pieces(model)
    size = sum(piece.size_bytes for piece in (*weights, *factors))
    # The tokenizer may be written twice.
    check_disk_space(out, size + 2 * sum(file.size for file in shards.manifest.files_with(MODEL)))
    state = (
        f"{settings.run} at step {model.weights.step}" if settings.run else "the untrained model (no --run)"
    )
    note(f"Exporting {state} as {settings.format} to {out}: {size_text(size)}.")
    remarks = list(nf4.left_out) if nf4 else []
    for remark in remarks:
        warn(remark)

    with (
        exporting(out) as work,
        tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar,
    ):
        folder = work if merged else work / peft.BASE_FOLDER
        tokenizer = write_model_files(model, settings, folder, nf4.quantization_config if nf4 else None)
        if not merged:
            base = out.resolve() / peft.BASE_FOLDER
            write_json(work / peft.CONFIG_NAME, peft.adapter_config(model, base))
            write_file(work / peft.WEIGHTS_NAME, factors, bar.update)
            if tokenizer is not None and not place_adapter_tokenizer(model, tokenizer, work):
                note(
                    f"The tokenizer is in {base} only: beside the adapter, PEFT would resize the embeddings."
                )
        write_model(folder, weights, settings.max_shard_bytes, bar.update)
        (work / "README.md").write_text(model_card(model, settings, remarks), encoding="utf-8")
        if _run_version(settings.run) != run_version:
            raise UserError(f"{settings.run} was saved again during the export. Export it again.")
    return out


def _run_version(run: Path | None) -> tuple[int, int] | None:
    """Changes when training replaces the adapter, after which an export would mix two steps."""
    if run is None or not (run / ADAPTER_NAME).is_file():
        return None
    status = (run / ADAPTER_NAME).stat()
    return status.st_ino, status.st_mtime_ns
