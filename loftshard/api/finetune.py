"""The commands as functions, for a script or a notebook: a fine-tune, and the run that it gives."""

import base64
import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loftshard.api.records import Data, PathLike, data_files, png_bytes
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.options import from_values, options_of, plain_values, table_values, user_path
from loftshard.export.settings import ExportSettings
from loftshard.objectives.reward_code import sending
from loftshard.quantize.settings import LoftqSettings
from loftshard.run.folder import Run
from train.launcher.spawn import checked_job, run_job
from train.pipeline import Pipeline
from train.resolve import resolve_evaluation
from train.settings import GenerateSettings, PipelineSettings

if TYPE_CHECKING:
    from train.generate.generator import Generator

Messages = Sequence[Mapping[str, Any]]


def finetune(
    model: PathLike | None = None, data: Data | None = None, *, config: PathLike | None = None, **options: Any
) -> "TrainedRun":
    """Prepare `model` if its shards are not there, and train it, as `train --model` does.

    `data` and `eval_data` are files, or records such as a `datasets.Dataset` holds. `options` are the flags of
    `train`, and those that only `prep loftq` has, such as `bits` and `rank`. A `reward` may be a function.
    `init_from` may be a run.
    """
    options = {
        name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in options.items()
    }
    own = {spec.name for spec in options_of(PipelineSettings)}
    only_loftq = {spec.name for spec in options_of(LoftqSettings)} - own - {"overwrite"}
    loftq = {name: options.pop(name) for name in only_loftq & options.keys()}
    with _as_a_command(), sending(reward := options.get("reward")) as reward_names:
        checked = plain_values(from_values(LoftqSettings, loftq))
        options |= {"model": model and os.fspath(model), "data": data_files(data)}
        options |= {"eval_data": data_files(options.get("eval_data")), "reward": reward_names}
        pipeline = Pipeline(
            table_values(PipelineSettings, options, "finetune"),
            None if config is None else Path(config),
            {name: checked[name] for name, value in loftq.items() if value is not None},
        )
        if (run := pipeline.train()) is None:
            raise UserError("`finetune` starts its own ranks. Run this program with no launcher.")
        pipeline.export(run)
    return TrainedRun(run, trust_remote_code=pipeline.trusts_remote_code, reward=reward)


def open_run(
    folder: PathLike, *, shards: PathLike | None = None, trust_remote_code: bool = False
) -> "TrainedRun":
    """A run that `train` or `finetune` wrote. `shards` says where its shards are, if they have moved."""
    with explain_os_errors():
        Run(user_path(folder)).find_weights("last")
    return TrainedRun(user_path(folder), None if shards is None else user_path(shards), trust_remote_code)


@dataclass(frozen=True)
class TrainedRun:
    """Each method's `options` are the flags of the command of its name."""

    path: Path
    shards: Path | None = None
    trust_remote_code: bool = False
    reward: Any = field(default=None, compare=False)  # as `finetune` was given it, to evaluate with

    def __fspath__(self) -> str:
        return str(self.path)

    def evaluate(self, data: Data | None = None, **options: Any) -> dict[str, Any]:
        """What `train eval --json` prints, by default for the run's held-out data."""
        from train.generate.answers import Scorer

        own = self.reward if options.get("objective") in (None, "grpo") else None
        with _as_a_command(), sending(options.get("reward", own)) as reward_names:
            options |= {"data": data_files(data), "reward": reward_names}
            job = checked_job(lambda: resolve_evaluation(self._values(options)))
            scorer = Scorer(job) if job.settings.generate else None
            return run_job(job) | (scorer.score() if scorer else {})

    def generate(self, prompt: str | Messages | Sequence[str | Messages], **options: Any) -> str | list[str]:
        """The answer to a text or a chat, or a list of answers to a list of those.

        `image` is a path or a Pillow image, or a list of them, that every prompt asks about.
        The model stays loaded until the options change or other work starts.
        """
        from loftshard.data.prompts import PromptColumns, unanswered
        from train.generate.answers import collect_prompts

        is_one = isinstance(prompt, str) or any(isinstance(each, Mapping) for each in prompt)
        given = options.pop("image", None) or []
        images = [_image_source(each) for each in (given if isinstance(given, list | tuple) else [given])]
        values = table_values(GenerateSettings, self._values(options), "generate")
        for name in values.keys() & {"input", "output"}:
            raise UserError(f"`generate` takes prompts and returns their answers. Leave `{name}` out.")
        with explain_os_errors():
            settings = from_values(GenerateSettings, values)
            columns = PromptColumns(settings.records, lambda _: None)
            columns.folder, prompts = Path.cwd(), []
            for number, each in enumerate([prompt] if is_one else prompt, 1):
                cells = {"prompt" if isinstance(each, str) else "messages": each, "images": images or None}
                record = columns.record(f"prompt {number}", cells)
                prompts += collect_prompts([record], unanswered, f"Prompt {number}", "a prompt")
            weights = Run(self.path).find_weights(settings.weights.step)
            generator = _generator(settings, weights and (weights, weights.stat().st_mtime_ns))
            encoded = [generator.encode(each.with_system(settings.system)) for each in prompts]
            answers = [answer.text for answer in generator.answer_all(encoded)]
        return answers[0] if is_one else answers

    def export(self, out: PathLike, **options: Any) -> Path:
        """Returns `out`."""
        from loftshard.export.command import export

        with _as_a_command():
            values = table_values(ExportSettings, self._values(options | {"out": user_path(out)}), "export")
            return export(from_values(ExportSettings, values))

    def _values(self, options: Mapping[str, Any]) -> dict[str, Any]:
        own = {"run": self.path, "shards": self.shards, "trust_remote_code": self.trust_remote_code}
        return Run(self.path).with_shards(own | dict(options))


@lru_cache(maxsize=1)
def _generator(settings: GenerateSettings, version: object) -> "Generator":
    """`version` changes when the run's weights do. The weights load later, once the last generator is gone."""
    from train.generate.generator import Generator

    return Generator(settings)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Ranks need the GPU's memory, so this process gives up what it holds."""
    if _generator.cache_info().currsize:
        import torch

        _generator.cache_clear()
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
    try:
        with explain_os_errors():
            yield
    except SystemExit as stop:
        raise KeyboardInterrupt("Stopped. A run goes on from its last checkpoint with resume=True.") from stop


def _image_source(image: Any) -> str:
    if isinstance(image, str | os.PathLike):
        return str(os.fspath(image))
    return f"data:image/png;base64,{base64.b64encode(png_bytes(image)).decode()}"
