"""Stage one from end to end: check all that can be checked, quantize the layers, then publish the folder."""

import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from loftshard.base.atomic import work_folder
from loftshard.base.console import note, warn
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.data.record import Record
from loftshard.data.tokenize.tokenizer import auto_loads_alike, load_tokenizer, write_tokenizer
from loftshard.format.layout import LayerSpec
from loftshard.format.local_paths import without_local_paths
from loftshard.format.manifest import (
    ADDED_TOKENS,
    BUFFERS_NAME,
    MANIFEST_NAME,
    MODEL,
    REPORT,
    SHARDS,
    SOURCE_VOCAB_SIZE,
    STAGE_ONE,
    FileSpec,
    Manifest,
    write_manifest,
)
from loftshard.format.publish import building, check_destination, check_disk_space, other_model
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorEntry
from loftshard.format.writer import describe_file, describe_parameter, write_carried, write_tensors
from loftshard.hf.hub import locate, model_files_in
from loftshard.hf.source import SourceModel
from loftshard.hf.structure import check_forward
from loftshard.quantize.calibration.samples import PROBE_TOKENS, Samples, calibration_windows
from loftshard.quantize.fingerprint import FINGERPRINT, Inputs, plain_difference, recorded_settings
from loftshard.quantize.layers import QuantizeJob, quantize_layers
from loftshard.quantize.mixed_precision import allocate_bits, measure_sensitivities
from loftshard.quantize.plan import mixed_precision_matrices, plan_layers
from loftshard.quantize.report import HTML_NAME, JSON_NAME, build_report, summary
from loftshard.quantize.report_html import report_page
from loftshard.quantize.resume import ResumeState
from loftshard.quantize.settings import NO_CALIBRATION, SYNTHETIC, LoftqSettings
from loftshard.quantize.solver.gptq import triton_failure

_SENSITIVITIES = "costs"  # their key in the resume state


def quantize_model(
    settings: LoftqSettings,
    world: World,
    shards: Path | None = None,
    streams: Sequence[Iterable[Record]] = (),
) -> None:
    """Write the folder `settings.out`, resuming if the same job was interrupted. Every process calls this.

    If the result will be packed into `shards`, that folder is checked first too. `streams` are records to calibrate
    on, in the place of the data that `settings` names.
    """
    out, earlier = settings.out, _Earlier(settings)
    world.from_main(lambda: earlier.read(shards))
    location = locate(str(settings.model), settings.revision, settings.trust_remote_code)
    source = SourceModel(location, settings.trust_remote_code)
    check_forward(source.meta_model, source.structure.layers)
    if settings.add_tokens:
        _add_tokens(source, settings, world)
    layers = plan_layers(source.structure, settings)
    world.from_main(lambda: earlier.check_plan(layers))
    mixed = mixed_precision_matrices(source.structure, settings)
    quantizes = any(spec.quantized for layer in layers for spec in layer.matrices)
    calibrated = quantizes and settings.calibration != NO_CALIBRATION
    samples = None
    if calibrated or mixed:
        samples = Samples.received(world.from_main(lambda: calibration_windows(source, settings, streams)))
    if not location.has_tokenizer and world.is_main:
        also = " Calibration uses random tokens alone." if samples else ""
        warn(f"{location.name} has no tokenizer, and `train` needs one to read text.{also}")
    if world.is_main and not (out / MANIFEST_NAME).exists():  # early, before the weights are downloaded
        _check_space(source, layers, settings, bool(mixed), carried=[])
    tokens = samples.identity() if samples else []
    hashes = world.from_main(lambda: earlier.check_inputs(Inputs(source, tokens), layers, world.device.type))
    if hashes is None:
        return
    if world.is_main and source.checkpoint.quantization:
        note(
            f"{location.name} is published in {source.checkpoint.quantization}. Its weights are decoded to bf16, "
            "and those are what the quantization approximates."
        )

    if calibrated and (reason := triton_failure(world.device)):
        warn(f"GPTQ runs in PyTorch, which is slower, because Triton cannot be used: {reason}")
    job = QuantizeJob(source, settings, world, samples if calibrated else None)
    model_files: list[FileSpec] = []
    with ExitStack() as stack:

        def open_work_folder() -> str:
            _check_space(source, layers, settings, bool(mixed), _carried_entries(source))
            work = stack.enter_context(building(out, STAGE_ONE, earlier.replaceable, resumable=True))
            ResumeState(work).claim(hashes[FINGERPRINT])
            model_files.extend(_write_model_files(source, work, settings.trust_remote_code))
            return str(work)

        state = ResumeState(Path(world.from_main(open_work_folder)))
        sensitivities = _sensitivities(job, layers, state, samples.probes) if mixed and samples else {}
        if mixed:
            specs = (spec for layer in layers for spec in layer.matrices if spec.name in mixed)
            widths = allocate_bits({spec: sensitivities[spec.name] for spec in specs}, settings.bits)
            layers = plan_layers(source.structure, settings, widths)
        # Error propagation takes twice as long, and on synthetic text at 4 bits it gains little.
        below_4_bits = any(spec.bits < 4 for layer in layers for spec in layer.matrices)
        error_propagation = calibrated and (below_4_bits or settings.calibration != SYNTHETIC)
        quantize_layers(replace(job, error_propagation=error_propagation), layers, state, "Quantizing")
        lines = (
            _finish_folder(job, layers, state, model_files, hashes, sensitivities) if world.is_main else []
        )
    for line in lines:
        note(line)
    world.wait_for_all()


class _Earlier:
    """What the destinations hold already, which only the first process reads. Another job's output is refused."""

    def __init__(self, settings: LoftqSettings) -> None:
        self._settings = settings
        self._folders: dict[Path, Manifest] = {}
        self._other_plans: set[Path] = set()
        self.replaceable: str | None = None  # the `model_id` in --out, if that model may go

    def read(self, shards: Path | None) -> None:
        packed = check_destination(shards, SHARDS) if shards else None
        if own := check_destination(self._settings.out, STAGE_ONE):
            self._folders[self._settings.out] = own
        if shards and packed and not (own and own.model_id == packed.model_id):
            self._folders[shards] = packed

    def check_plan(self, layers: Sequence[LayerSpec]) -> None:
        for path, old in self._folders.items():
            if difference := plain_difference(old, self._settings, layers):
                self._refuse(path, difference)
                self._other_plans.add(path)

    def check_inputs(
        self, inputs: Inputs, layers: Sequence[LayerSpec], device_type: str
    ) -> dict[str, str] | None:
        """The job's hashes, or None if its output is there already."""
        out = self._settings.out
        same = {
            path for path, old in self._folders.items() if inputs.gave(old, device_type)
        } - self._other_plans
        for path in self._folders.keys() - same:
            self._refuse(path, "from other weights, files or calibration tokens")
        if old := self._folders.get(out):
            folder = ModelFolder(out)
            whole = out in same and not any(folder.faults(set(old.files) - set(old.files_with(REPORT))))
            if whole and not any(folder.faults(old.files_with(REPORT))):
                note(f"{out} already holds this model with these settings, so it is kept.")
                return None
            # On other hardware the same job gives other bytes, which must not replace sound weights.
            self.replaceable = old.model_id if self._settings.overwrite or not whole else None
        return inputs.hashes(recorded_settings(self._settings, layers), device_type)

    def _refuse(self, path: Path, difference: str) -> None:
        if not self._settings.overwrite:
            raise other_model(path, self._folders[path], difference)


def _add_tokens(source: SourceModel, settings: LoftqSettings, world: World) -> None:
    if not source.location.has_tokenizer:
        raise UserError(
            f"{source.location.name} has no tokenizer to add tokens to. Put the model's tokenizer files in its folder."
        )
    source.add_tokens(load_tokenizer(source.location.folder, settings.trust_remote_code), settings.add_tokens)
    if world.is_main and (added := source.added):
        listed = ", ".join(f"{token!r} (id {index})" for token, index in islice(added.ids.items(), 8))
        note(
            f"Adding {len(added.ids):,} token(s), for {added.size:,} embeddings in all: {listed}"
            f"{' and others' if len(added.ids) > 8 else ''}."
        )


def _check_space(
    source: SourceModel,
    layers: Sequence[LayerSpec],
    settings: LoftqSettings,
    mixed: bool,
    carried: Sequence[TensorEntry],
) -> None:
    packed = sum(layer.packed_bytes + 4 * layer.lora_elements for layer in layers)
    weights = sum(spec.weight_count for layer in layers for spec in layer.matrices)
    if mixed:  # The trial is removed before the real run, but it needs room for each layer's output too.
        hidden = 4 * PROBE_TOKENS * source.meta_model.get_input_embeddings().weight.shape[1] * len(layers)
        packed += max(hidden, int(weights * (settings.bits - min(int(settings.bits), 4)) / 8))
    ordinary = 2 * (sum(parameter.numel() for parameter in source.meta_model.parameters()) - weights)
    files = sum((source.location.folder / name).stat().st_size for name in source.location.model_files)
    files += sum(entry.size_bytes for entry in carried)
    check_disk_space(settings.out, packed + ordinary + files, work_folder(settings.out))


def _carried_entries(source: SourceModel) -> list[TensorEntry]:
    return [TensorEntry(key, stored.dtype, stored.shape) for key, stored in source.checkpoint.carried.items()]


def _sensitivities(
    job: QuantizeJob, layers: Sequence[LayerSpec], state: ResumeState, probes: Tensor
) -> dict[str, float]:
    """For mixed precision: quantize every matrix at one width, as a trial, and measure the KL that each causes."""
    trial = ResumeState(state.folder / "trial")
    if job.world.from_main(lambda: state.read(_SENSITIVITIES)) is None:
        trial.folder.mkdir(exist_ok=True)
        once = replace(job, settings=replace(job.settings, iters=1))
        quantize_layers(once, layers, trial, "Trial quantization")
        if job.world.is_main:
            sensitivities = measure_sensitivities(job, layers, trial, probes)
            state.write(_SENSITIVITIES, {spec.name: kl for spec, kl in sensitivities.items()})
            shutil.rmtree(trial.folder)
    return job.world.from_main(lambda: state.read(_SENSITIVITIES))


def _write_model_files(source: SourceModel, folder: Path, trust_remote_code: bool) -> list[FileSpec]:
    """A program that loads the shards' tokenizer with `AutoTokenizer` must get the ids that `train` does."""
    files = source.write_model_files(folder)
    try:
        tokenizer = load_tokenizer(folder, trust_remote_code) if source.location.has_tokenizer else None
    except UserError:  # The command that needs it will say why.
        return files
    if tokenizer is None or auto_loads_alike(tokenizer, folder):
        return files
    write_tokenizer(tokenizer, folder)
    names = {*(file.name for file in files), *model_files_in(folder)}
    return [describe_file(folder, name, MODEL) for name in sorted(names)]


def _finish_folder(
    job: QuantizeJob,
    layers: Sequence[LayerSpec],
    state: ResumeState,
    model_files: Sequence[FileSpec],
    hashes: dict[str, str],
    sensitivities: dict[str, float],
) -> list[str]:
    """Add all that is not a layer, with the manifest last. Returns what to tell the user."""
    source, work = job.source, state.folder
    records = [state.record(index) for index in range(len(layers))]
    files = [*model_files, *(record.file for record in records)]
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
    if carried := _carried_entries(source):
        files.append(write_carried(work, carried, lambda key: source.checkpoint.carried[key].read()))
    recorded = recorded_settings(job.settings, layers) | hashes
    if source.added:
        recorded |= {ADDED_TOKENS: dict(source.added.ids), SOURCE_VOCAB_SIZE: source.added.old_size}
    origin = replace(source.identity, quantization=source.checkpoint.quantization)
    if not origin.revision:
        origin = replace(origin, name=str(source.location.folder.resolve()))
    manifest = without_local_paths(
        Manifest(STAGE_ONE, None, origin, recorded, tuple(layers), tuple(parameters), ())
    )
    report = build_report(manifest, [errors for record in records for errors in record.errors], sensitivities)
    for name, text in (
        (JSON_NAME, json.dumps(report, indent=1) + "\n"),
        (HTML_NAME, report_page(report, manifest)),
    ):
        (work / name).write_text(text, encoding="utf-8")
        files.append(describe_file(work, name, REPORT))
    write_manifest(work, replace(manifest, files=tuple(files)))
    return [*summary(report), f"The worst matrices, and what to change: {job.settings.out / HTML_NAME}"]
