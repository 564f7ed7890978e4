"""From flags to a job with final settings. This is the one place where settings are layered and defaults are fitted.

It runs once for a command, before any rank starts and without importing torch.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loftshard.base.console import quoted
from loftshard.base.distributed import is_main_process, world_from_environment
from loftshard.base.errors import UserError
from loftshard.base.options import from_values, options_of, plain_values, table_values, user_path, with_values
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.objectives.objective import Objective
from loftshard.objectives.sft import SFT
from loftshard.objectives.table import OBJECTIVES
from loftshard.run.folder import Run
from loftshard.run.held_out import check_not_trained_on, held_out_sources
from loftshard.run.record import RunRecord
from train.job import EvalJob, TrainJob
from train.optim import trains_full_weights
from train.run.folder import RunFolder, latest_run_path
from train.settings import EvalSettings, OutputSettings, TrainSettings, WeightsSettings
from train.zero.config import INERT_SECTIONS


def layered_training(
    typed: Mapping[str, Any], is_whole: bool = False
) -> tuple[dict[str, Any], RunFolder | None]:
    """The given values over a resumed run's own, and the run's folder if it is known.

    Where the given ones are the whole job, what they leave out has its default, and the run adds only its shards.
    """
    values = _given(TrainSettings, typed)
    output = from_values(OutputSettings, values | {"out": values.get("out") or None})
    path = output.out or (latest_run_path() if output.resume else None)
    out = RunFolder(path) if path else None
    if out and output.resume and out.record:
        out.check_unchanged(values)
        if out.has_work() or not is_whole:
            out.record.objective.check_reused(values, str(out), is_binding=out.has_work())
        if not is_whole:
            values = _layered(_carried_over(out.record, values, out), values)
        elif out.has_work():
            values = out.with_shards(values)
    elif out and output.resume and "reward" in values and "objective" not in values and is_main_process():
        # The run was to say that it is GRPO. Without this, the blame would fall on --reward.
        raise UserError(
            f"{out} holds no run to resume. Check --out, or add --objective grpo to start one there."
        )
    if first := values.get("init_from"):
        values = Run(user_path(str(first))).with_shards(values)
    return values | {"out": path}, out


def resolve_training(typed: Mapping[str, Any], is_whole: bool = False) -> TrainJob:
    """In order of precedence: the given values, a resumed run's own settings, and the defaults."""
    values, out = layered_training(typed, is_whole)
    job = TrainJob.open(from_values(TrainSettings, values), out)
    config = None if "deepspeed_config" in _given(TrainSettings, typed) else job.deepspeed_config
    if config and (active := sorted(config.values.keys() - INERT_SECTIONS)):
        raise UserError(
            f"{out} names the DeepSpeed config {config.path}, whose `{active[0]}` could act outside the run. If you "
            f"trust it, give --deepspeed-config {quoted(config.path)} again."
        )
    # A second stage writes its chats as the first did. Once it has started, `job.run` is that stage itself.
    if job.run:
        job = replace(job, settings=replace(job.settings, dataset=job.run.as_trained(job.settings.dataset)))
    if job.run and not job.began and is_main_process():
        for held_out in job.sources()[1:]:
            check_not_trained_on(job.run, held_out, job.dataset)
    fitted = {name: value for name, value in _fitted_defaults(job).items() if name not in values}
    return replace(job, settings=with_values(job.settings, **fitted))


def _fitted_defaults(job: TrainJob) -> dict[str, Any]:
    """The defaults that depend on the job. A run stores them with its settings, and so resumes as it began."""
    objective = job.settings.objective
    return {"lr": objective.full_lr if trains_full_weights(job.folder.manifest) else objective.lora_lr}


def _carried_over(record: RunRecord, given: Mapping[str, Any], out: RunFolder) -> dict[str, Any]:
    if given.get("eval_data") and record.inputs.eval_split:
        raise UserError(
            f"{out} holds out a share of its data with --eval-split, and cannot resume with --eval-data. To "
            f"evaluate on other data, use `train eval --run {quoted(out.path)} --data FILE`."
        )
    # Another launcher decides the world size, whatever the run was started with.
    dropped = ("relabel", "world_size") if world_from_environment() else ("relabel",)
    return {name: value for name, value in record.settings.items() if name not in dropped}


def _given(settings_class: type, typed: Mapping[str, Any]) -> dict[str, Any]:
    """A program may call with a name that is no option, or with None for the default."""
    values = table_values(settings_class, typed, "The settings")
    return {name: value for name, value in values.items() if value is not None}


def _layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    length = {"steps", "epochs"}
    replaced = length if length & upper.keys() else set()
    return {**{name: value for name, value in lower.items() if name not in replaced}, **upper}


def resolve_evaluation(typed: Mapping[str, Any]) -> EvalJob:
    """Flags, then what the run has on record, then the defaults."""
    values = _given(EvalSettings, typed)
    weights = from_values(WeightsSettings, values)
    run = Run(weights.run) if weights.run else None
    record, values = (run.record, run.with_shards(values)) if run else (None, values)
    if run and record and not values.get("data"):
        values = _as_held_out(run, record, values)
    if record and record.dataset.seq_len:
        values.setdefault("seq_len", record.dataset.seq_len)
    if not values.get("objective"):
        names = from_values(EvalSettings, {"data": values.get("data")}).data or held_out_sources(run).names
        preferred = type(record.objective) if record else SFT
        values["objective"] = suited_objective(names[0], from_values(DataSettings, values), preferred).name
    if record and values["objective"] == record.objective.name:
        record.objective.check_reused(values, str(run), is_binding=False)
        values = plain_values(record.objective) | values
    settings = from_values(EvalSettings, values)
    if run:
        settings = replace(settings, dataset=run.as_trained(settings.dataset))
    if run and settings.generate and is_main_process() and run.means_best(weights.step):
        # The loss and the answers are of one step, though a run that is still training may find a better one.
        run.note_choice("best")
        settings = with_values(settings, step=run.step_number("best"))
    return EvalJob.open(settings, run)


def _as_held_out(run: Run, record: RunRecord, given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own held-out data is read with the run's data options, unless flags give others."""
    own = plain_values(record.dataset) | {"objective": record.objective.name}
    # Trust is never inherited, and `as_trained` sees to the template.
    for name in ("trust_remote_code", "chat_template", "chat_template_kwargs"):
        del own[name]
    # These decide which records the split would hold out.
    deciding = own.keys() & given.keys() - {"seq_len", "packing", "share_prefixes"}
    for spec in options_of(EvalSettings) if record.inputs.eval_split else ():
        if spec.name in deciding and spec.plain(given[spec.name]) != own[spec.name]:
            raise UserError(
                f"The held-out split of {run} can only be read as the run read it. Leave {spec.flag} out, or "
                "give --data."
            )
    return own | dict(given)


def suited_objective(
    source: str, settings: DataSettings, preferred: type[Objective] = SFT
) -> type[Objective]:
    """The default --objective of `train eval` and `train data`: `preferred`, if it reads the source's records."""
    from loftshard.data.read import holds_pairs

    pairs = bool(settings.chosen_column or settings.rejected_column)
    pairs = pairs or holds_pairs(source, settings, preferred.records is RecordKind.PAIRS)
    if preferred.records is RecordKind.PROMPTS and not pairs:  # Any other record has a prompt.
        return preferred
    kind = RecordKind.PAIRS if pairs else RecordKind.ANSWERS
    return next(each for each in (preferred, *OBJECTIVES.values()) if each.records is kind)
