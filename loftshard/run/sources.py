"""The data that a run trains on and holds out."""

from typing import TYPE_CHECKING, Any

from loftshard.base.errors import UserError
from loftshard.data.settings import DPO, SAMPLE_PATH
from loftshard.run.folder import trained_settings
from loftshard.run.settings import EvalSettings, ModelSettings, TrainSettings

if TYPE_CHECKING:
    from loftshard.data.sources import Sources


def run_settings(settings: ModelSettings) -> dict[str, Any]:
    """Those of the run that an evaluation is of."""
    return trained_settings(settings.run if isinstance(settings, EvalSettings) else None)


def data_sources(settings: ModelSettings) -> list["Sources"]:
    """What a job reads: its data and then, if there is any, its held-out data."""
    from loftshard.data.sources import Sources
    from loftshard.data.split import Split

    if isinstance(settings, EvalSettings):
        if settings.data:
            return [Sources(settings.data)]
        if held_out := data_sources(TrainSettings(**run_settings(settings)))[1:]:
            return held_out
        because = f": {settings.run} has no held-out data" if settings.run else ""
        raise UserError(f"`train eval` needs --data FILE, the data to evaluate on{because}.")
    assert isinstance(settings, TrainSettings)
    if settings.objective == DPO and not settings.data:
        raise UserError(
            "--objective dpo needs --data FILE, with a chosen and a rejected answer to each prompt."
        )
    names = settings.data or (str(SAMPLE_PATH),)
    if not settings.eval_split:
        return [Sources(each) for each in (names, settings.eval_data) if each]
    if settings.eval_data:
        raise UserError("--eval-split and --eval-data both say what is held out. Give one of them.")
    split = Split(names, settings, settings.eval_split, settings.seed)
    return [Sources(names, split), Sources(names, split, held_out=True)]
