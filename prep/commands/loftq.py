"""`prep loftq`: stage one. Check everything that can be checked, fit the layers, then publish the folder."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from prep.console import note, warn
from prep.distributed import World, joined_world
from prep.errors import FormatError, UserError
from prep.format.layout import LayerSpec
from prep.format.manifest import BUFFERS_NAME, MANIFEST_NAME, MODEL, STAGE_ONE, Manifest, write_manifest
from prep.format.publish import building, check_destination, check_disk_space, work_folder
from prep.format.reader import ModelFolder
from prep.format.writer import copy_model_files, describe_parameter, write_tensors
from prep.hf.hub import locate
from prep.hf.source import SourceModel
from prep.quantize.calibration.samples import PROBE_TOKENS, calibration_windows
from prep.quantize.driver import Job, fit_layers
from prep.quantize.mixed_precision import allocate_bits, measure_costs
from prep.quantize.plan import open_matrices, plan_layers
from prep.quantize.report import HTML_NAME, build_report, summary, write_report
from prep.quantize.resume import ResumeState, fingerprint, recorded_settings
from prep.settings import NO_CALIBRATION, SYNTHETIC, LoftqSettings, choose_model


def run_loftq(settings: LoftqSettings) -> Path:
    with joined_world() as world:
        try:
            _run(_with_model(settings, world), world)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The device {world.device} ran out of memory. Free it and run again, which resumes; or lower "
                "--calibration-tokens, use --calibration none, or hide the device to run on the CPU."
            ) from error
        except KeyboardInterrupt:
            if world.is_main and work_folder(settings.out).exists():
                note("Interrupted. The same command goes on from the last finished layer.")
            raise
    return settings.out


def _with_model(settings: LoftqSettings, world: World) -> LoftqSettings:
    name, shown = choose_model(settings.model)
    if world.is_main:
        note(
            f"Preparing {shown}: {settings.bits:g} bits, rank {settings.rank}, "
            f"calibration {settings.calibration}, on {world.device.type}."
        )
    return replace(settings, model=name)


def _run(settings: LoftqSettings, world: World) -> None:
    out = settings.out
    world.from_main(lambda: check_destination(out, STAGE_ONE))
    location = locate(str(settings.model), settings.revision, settings.trust_remote_code)
    source = SourceModel(location, settings.trust_remote_code)
    layers, mixed = plan_layers(source.structure, settings), open_matrices(source.structure, settings)
    calibrated = settings.calibration != NO_CALIBRATION and any(
        m.quantized for x in layers for m in x.matrices
    )
    tokens = world.from_main(
        lambda: list(calibration_windows(source, settings)) if calibrated or mixed else []
    )
    if not location.has_tokenizer and world.is_main:
        also = " Calibration uses random tokens alone." if tokens else ""
        warn(f"{location.name} has no tokenizer, and `train` needs one to read text.{also}")
    if world.is_main and not (out / MANIFEST_NAME).exists():
        _check_space(source, layers, settings, bool(mixed))
    identity = world.from_main(lambda: fingerprint(source, settings, tokens, world.device))
    if world.from_main(lambda: _already_made(out, identity)):
        return

    job = Job(source, settings, world, tokens[0] if calibrated else None)
    with ExitStack() as stack:

        def open_journal() -> Path:
            _check_space(source, layers, settings, bool(mixed))
            work = stack.enter_context(building(out, STAGE_ONE, resumable=True))
            ResumeState(work).claim(identity)
            return work

        journal = ResumeState(world.from_main(open_journal))
        costs = _sensitivities(job, layers, journal, tokens[1]) if mixed else {}
        if mixed:
            specs = (spec for layer in layers for spec in layer.matrices if spec.name in mixed)
            widths = allocate_bits({spec: costs[spec.name] for spec in specs}, settings.bits)
            layers = plan_layers(source.structure, settings, widths)
        # A corrective fit takes twice as long, and on synthetic text at 4 bits it gains little.
        coarse = any(spec.bits < 4 for layer in layers for spec in layer.matrices)
        corrective = calibrated and (coarse or settings.calibration != SYNTHETIC)
        fit_layers(replace(job, corrective=corrective), layers, journal, "Quantizing")
        lines = _complete(job, layers, journal, identity, costs) if world.is_main else []
    for line in lines:
        note(line)
    world.gather(None)


def _check_space(
    source: SourceModel, layers: Sequence[LayerSpec], settings: LoftqSettings, mixed: bool
) -> None:
    packed = sum(layer.packed_bytes + 4 * layer.lora_elements for layer in layers)
    weights = sum(spec.weight_count for layer in layers for spec in layer.matrices)
    if mixed:  # The trial fit is removed before the real one, but it needs room for each layer's output too.
        hidden = 4 * PROBE_TOKENS * source.meta_model.get_input_embeddings().weight.shape[1] * len(layers)
        packed += max(hidden, int(weights * (settings.bits - min(int(settings.bits), 4)) / 8))
    ordinary = 2 * (sum(parameter.numel() for parameter in source.meta_model.parameters()) - weights)
    files = sum((source.location.folder / name).stat().st_size for name in source.location.model_files)
    written = sum(path.stat().st_size for path in work_folder(settings.out).rglob("*") if path.is_file())
    check_disk_space(settings.out, packed + ordinary + files - written)


def _already_made(out: Path, identity: str) -> bool:
    with suppress(FormatError):
        folder = ModelFolder(out)
        if folder.manifest.settings.get("fingerprint") == identity and not any(folder.faults()):
            note(f"{out} already holds this model with these settings, so it is kept.")
            return True
    return False


def _sensitivities(
    job: Job, layers: Sequence[LayerSpec], journal: ResumeState, probes: Tensor
) -> dict[str, float]:
    """Fit every matrix at one width, as a trial, and measure what each one's error costs."""
    trial = ResumeState(journal.folder / "trial")
    if job.world.from_main(lambda: journal.recall("costs")) is None:
        trial.folder.mkdir(exist_ok=True)
        once = replace(job, settings=replace(job.settings, iters=1))
        fit_layers(once, layers, trial, "Trial fit")
        if job.world.is_main:
            costs = measure_costs(job, layers, trial, probes)
            journal.remember("costs", {spec.name: cost for spec, cost in costs.items()})
            shutil.rmtree(trial.folder)
    return job.world.from_main(lambda: journal.recall("costs"))


def _complete(
    job: Job, layers: Sequence[LayerSpec], journal: ResumeState, identity: str, costs: dict[str, float]
) -> list[str]:
    """Add all that is not a layer, with the manifest last. Returns what to tell the user."""
    source, work = job.source, journal.folder
    records = [journal.record(index) for index in range(len(layers))]
    files = copy_model_files(source.location.folder, source.location.model_files, work)
    files += [record.file for record in records]
    parameters = [parameter for record in records for parameter in record.parameters]
    for index, name in enumerate(source.structure.outer):
        tensor = source.checkpoint.read(name).to(torch.bfloat16)
        files.append(write_tensors(work / f"outer-{index:05d}.safetensors", {name: tensor}))
        parameters.append(describe_parameter(name, tensor, source.structure.aliases.get(name, ())))
        del tensor
    if buffers := {
        name: source.checkpoint.read(name) for name in source.structure.buffers if name in source.checkpoint
    }:
        files.append(write_tensors(work / BUFFERS_NAME, buffers, MODEL))
    recorded = {**recorded_settings(job.settings), "fingerprint": identity}
    manifest = Manifest(STAGE_ONE, None, source.identity, recorded, tuple(layers), tuple(parameters), ())
    report = build_report(manifest, [errors for record in records for errors in record.errors], costs)
    write_manifest(work, replace(manifest, files=(*files, *write_report(work, report))))
    return [*summary(report), f"The report is {job.settings.out / HTML_NAME}."]
