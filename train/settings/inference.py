"""The options of `train eval` and `train generate`, which use a run's weights."""

from dataclasses import dataclass
from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.base.options import Group, Settings, option, part
from loftshard.data.settings import RecordSettings
from loftshard.export.settings import ORIGINAL, QUANTIZED
from loftshard.run.settings import StepChoice, check_step, step_option
from train.generate.settings import AnswerSettings, SamplingSettings
from train.settings.shared import JobSettings, ModelSettings


@dataclass(frozen=True)
class WeightsSettings(Settings):
    """Which trained weights `eval` and `generate` lay over the shards."""

    run: Path | None = option(
        None,
        "The training run whose adapter to load. Default: none, which uses the untrained adapter init.",
        group=Group.MODEL,
        metavar="RUN",
    )
    step: StepChoice = step_option()
    base: str = option(
        QUANTIZED,
        "The weights to put the run's result on. quantized: those that it was trained on. original: the source "
        "model's own, which gives the model that `train export` writes by default.",
        group=Group.MODEL,
        choices=(QUANTIZED, ORIGINAL),
    )
    model: str | None = option(
        None,
        "Where the source model is, for --base original, if it has moved. Default: where `prep loftq` found it.",
        group=Group.MODEL,
        metavar="ID_OR_DIR",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_step(self.step, self.run)
        if self.model is not None and self.base != ORIGINAL:
            raise UserError(
                "--model says where the original weights are. Add --base original, or leave it out."
            )


@dataclass(frozen=True)
class EvalSettings(JobSettings):
    data: tuple[str, ...] = option(
        (),
        "Data file or Hugging Face dataset to evaluate on. Repeat the flag for several. Default: the "
        "held-out data of --run, with the run's data options.",
        group=Group.DATA,
        metavar="FILE",
    )
    weights: WeightsSettings = part(WeightsSettings)
    generate: bool = option(
        False,
        "Also answer each prompt, write the answers, and report exact match. This holds the whole quantized model "
        "on one device.",
        group=Group.GENERATION,
    )
    answers: AnswerSettings = part(AnswerSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answers.output and not self.generate:
            raise UserError("--output is for the answers of --generate. Add that, or leave --output out.")
        if self.ranks.shard_size and self.weights.base == ORIGINAL:
            raise UserError("--base original spreads its weights over all ranks. Leave --shard-size out.")


@dataclass(frozen=True)
class GenerateSettings(Settings):
    model: ModelSettings = part(ModelSettings)
    weights: WeightsSettings = part(WeightsSettings)
    records: RecordSettings = part(
        RecordSettings,
        only=(
            "prompt_column",
            "chat_template",
            "chat_template_kwargs",
            "text_unit",
            "encoding",
            "dataset_config",
        ),
    )
    answers: AnswerSettings = part(AnswerSettings)
    prompt: str | None = option(
        None,
        "The prompt. It is sent as a user message if there is a chat template.",
        group=Group.GENERATION,
        metavar="TEXT",
    )
    image: tuple[str, ...] = option(
        (),
        "An image that --prompt asks about. Repeat the flag for several. They stand at each `<image>` in the prompt, "
        "or else before it.",
        group=Group.GENERATION,
        metavar="FILE",
    )
    input: str | None = option(
        None,
        "Prompts to answer, instead of --prompt: a text file with one on each line, or a data file or dataset, which "
        "needs no answers.",
        group=Group.GENERATION,
        metavar="FILE",
    )
    system: str | None = option(
        None, "The system prompt, where a record has none of its own.", group=Group.GENERATION, metavar="TEXT"
    )
    sampling: SamplingSettings = part(SamplingSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.input is not None:
            raise UserError("--prompt and --input both say what to answer. Give one of them.")
        if self.image and not self.prompt:
            raise UserError("--image needs a --prompt. The records of --input name their own images.")
