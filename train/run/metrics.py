"""What a run reports: `metrics.jsonl`, `eval.jsonl`, trackers, the loss chart and the progress bar."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from loftshard.base.chart import Series, svg_chart
from loftshard.base.console import Progress, note
from loftshard.run.logs import EVAL_NAME, METRICS_NAME, SAMPLES_NAME, Evaluation, StepMetrics, read_log
from train.run.folder import RunFolder
from train.run.trackers import TrackedRun, Tracker
from train.settings import TrainSettings


class NullLogger:
    """The logger of every rank but rank 0."""

    def start(self) -> None: ...

    def step(self, metrics: StepMetrics) -> None: ...

    def evaluation(self, step: int, evaluation: Evaluation) -> None: ...

    def flush(self) -> None: ...


class RunLogger(NullLogger):
    """Logs the steps after `start`. Existing lines past it are from work that was lost, and are dropped."""

    def __init__(
        self, run: RunFolder, start: int, total: int, settings: TrainSettings, stack: ExitStack
    ) -> None:
        self._run, self._objective, headline = run, settings.objective, settings.objective.headline
        self._charted = {
            name: {step: row[headline] for step, row in self._truncate(name, start, headline).items()}
            for name in (METRICS_NAME, EVAL_NAME)
        }
        self._truncate(SAMPLES_NAME, start, None)
        tracked = TrackedRun(run, start, settings)
        self._trackers = [stack.enter_context(Tracker(name, tracked)) for name in settings.output.trackers]
        self._progress = stack.enter_context(Progress("Training", total, "step", initial=start, leave=True))

    def start(self) -> None:
        """Called just before the first step, to keep the first evaluation out of the time left."""
        self._progress.restart_clock()

    def step(self, metrics: StepMetrics) -> None:
        self._log(METRICS_NAME, "train", metrics.row())
        if metrics.sample:
            self._append(SAMPLES_NAME, {"step": metrics.step, **metrics.sample})
        loss = f"loss {metrics.loss:.4f}{self._objective.metrics_text(metrics.details)}"
        self._progress.update(detail=f"{loss}, {metrics.tokens_per_second:,.0f} tokens/s")

    def evaluation(self, step: int, evaluation: Evaluation) -> None:
        self._log(EVAL_NAME, "eval", {"step": step, **evaluation.row()})
        note(self._objective.evaluation_text(step, evaluation.row()))

    def flush(self) -> None:
        """Called before each checkpoint, so that no checkpoint is ever ahead of the log."""
        for name, figures in self._charted.items():
            if figures:
                with (self._run.path / name).open("a") as file:
                    os.fsync(file.fileno())
        training, held_out = self._charted.values()
        self._run.write_text("loss.svg", loss_chart(training, held_out, self._objective.headline))

    def _append(self, name: str, row: dict[str, Any]) -> None:
        with (self._run.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def _log(self, name: str, section: str, row: dict[str, Any]) -> None:
        self._append(name, row)
        self._charted[name][row["step"]] = row[self._objective.headline]
        for tracker in self._trackers:
            tracker.log(row["step"], {f"{section}/{key}": row[key] for key in row if key != "step"})

    def _truncate(self, name: str, start: int, figure: str | None) -> dict[int, dict[str, Any]]:
        path = self._run.path / name
        if not path.exists():
            return {}
        rows = {step: row for step, row in read_log(path, figure).items() if start and step <= start}
        self._run.write_text(name, "".join(json.dumps(row) + "\n" for row in rows.values()))
        return rows


_MOST_POINTS = 600


def loss_chart(training: Mapping[int, float], held_out: Mapping[int, float], figure: str = "loss") -> str:
    """Both map a step to that figure. A long run's steps are averaged in groups."""
    series = [
        Series(label, colour, points)
        for label, colour, losses in (("training", "#1f6fb2", training), ("held out", "#d9730d", held_out))
        if (points := _thinned(losses))
    ]
    return svg_chart(series, "Step", figure.capitalize(), x_max=max([0, *training, *held_out]))


def _thinned(losses: Mapping[int, float]) -> list[tuple[float, float]]:
    points = sorted((step, loss) for step, loss in losses.items() if math.isfinite(loss))
    size = max(math.ceil(len(points) / _MOST_POINTS), 1)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(loss for _, loss in group)) for group in groups]
