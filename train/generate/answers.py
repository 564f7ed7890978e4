"""Prompts from data files, and their answers to a file of JSON lines; and the scoring of `train eval --generate`.

The model is imported only once there is something to answer.
"""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from loftshard.base.console import warn
from loftshard.base.errors import UserError
from loftshard.data.prompts import Prompt, with_reference
from loftshard.data.record import Record
from train.generate.match import is_match
from train.job import EvalJob
from train.settings import GenerateSettings


def collect_prompts(
    records: Iterable[Record], prompt_of: Callable[[Record], Prompt | None], source: str, lacking: str
) -> list[Prompt]:
    prompts, skipped = [], []
    for record in records:
        if prompt := prompt_of(record):
            prompts.append(prompt)
        else:
            skipped.append(record.where)
    if not prompts:
        raise UserError(f"{source} has no record with {lacking}. Check that it is the data you meant.")
    if skipped:
        warn(f"{len(skipped):,} record(s) without {lacking} are not answered. The first is {skipped[0]}.")
    return prompts


def check_output(path: Path, inputs: Sequence[str]) -> None:
    """Before the long work."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --output the name of a file, such as answers.jsonl.")
    for name in map(os.path.expanduser, inputs):
        if path.exists() and os.path.exists(name) and path.samefile(name):
            raise UserError(
                f"The answers would overwrite {name}, which holds the prompts. Choose another --output."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"{path} cannot be written. Change its permissions, or choose another --output.")


@contextmanager
def writing_rows(path: Path | None) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """To stdout if there is no path. Each row is written at once, so an interrupted job keeps its answers."""
    # Lazily: an earlier file is replaced only when there is a first row.
    with click.open_file(path or "-", "wb", lazy=path is not None) as file:

        def write(row: Mapping[str, Any]) -> None:
            file.write(
                json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
            )
            file.flush()

        yield write


def warn_of_cut_answers(cut: int, total: int) -> None:
    if cut:
        warn(f"{cut:,} of {total:,} answers were cut short. Raise --max-new-tokens.")


class Scorer:
    """Answers each prompt greedily, and matches the answers with the references.

    It is made before the loss is computed, so that data with no prompts or a bad --output is refused at once.
    """

    def __init__(self, job: EvalJob) -> None:
        settings, (sources,) = job.settings, job.sources()
        self._settings = GenerateSettings(
            settings.model, settings.weights, settings.dataset, settings.answers
        )
        self._run, records = job.run, itertools.chain(*sources.records(settings.dataset))
        self._prompts = collect_prompts(
            records, with_reference, ", ".join(sources.names), "a prompt and an answer"
        )
        self._output = settings.answers.output or _default_output(job)
        check_output(self._output, sources.names)

    def score(self) -> dict[str, Any]:
        from train.generate.generator import Generator

        generator, prompts, encoded, refusals = Generator(self._settings, self._run), [], [], []
        for prompt in self._prompts:
            try:
                encoded.append(generator.encode(prompt))
                prompts.append(prompt)
            except UserError as error:  # The loss, too, leaves out a prompt that is too long.
                refusals.append(error)
        if not prompts:
            raise refusals[0]
        if refusals:
            warn(f"{len(refusals):,} prompt(s) are not answered. The first is {refusals[0]}")
        answers = generator.answer_all(encoded)
        matches = cut = 0
        with writing_rows(self._output) as write:
            for prompt, answer in zip(prompts, answers, strict=True):
                match = is_match(answer.text, generator.without_special_tokens(prompt.reference or ""))
                write({**prompt.as_json(), "reference": prompt.reference, **answer.as_json(), "match": match})
                matches, cut = matches + match, cut + (not answer.finished)
        warn_of_cut_answers(cut, len(prompts))
        counts = {"matches": matches, "prompts": len(prompts), "cut_short": cut}
        return {"exact_match": matches / len(prompts), **counts, "answers": str(self._output)}


def _default_output(job: EvalJob) -> Path:
    """Named for the data and the step, so that the two sides of a comparison do not replace each other."""
    data = (
        "+".join(re.sub(r"[^\w.-]+", "-", Path(name).stem)[:40] for name in job.settings.data[:4])
        or "held-out"
    )
    if job.run is None:
        return Path(f"answers-{data}-untrained.jsonl")
    return job.run.path / f"answers-{data}-step-{job.run.step_number(job.step)}.jsonl"
