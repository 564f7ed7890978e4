"""Prompts from data files, and the scoring of `train eval --generate`.

The model is imported only once there is something to answer.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from loftshard.base.atomic import refuse_links
from loftshard.base.console import warn
from loftshard.base.errors import UserError
from loftshard.data.prompts import Prompt, with_reference
from loftshard.data.record import Record
from loftshard.export.settings import ORIGINAL
from train.generate.output import check_output, writing_rows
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


def warn_of_cut_answers(cut: int, total: int, limit: int | None) -> None:
    if cut:
        why = "at --max-new-tokens" if limit else "since they only repeated themselves or never stopped"
        warn(f"{cut:,} of {total:,} answers were cut short, {why}.")


class Scorer:
    """Answers each prompt greedily, and matches the answers with the references.

    It is made before the loss is computed, so that data with no prompts or a bad --output is refused at once.
    """

    def __init__(self, job: EvalJob) -> None:
        settings, (sources,) = job.settings, job.sources()
        self._settings = GenerateSettings(
            settings.model, settings.weights, settings.dataset, settings.answers
        )
        self._run, records = job.run, itertools.chain(*sources.records(job.dataset))
        self._prompts = collect_prompts(
            records, with_reference, ", ".join(sources.names), "a prompt and an answer"
        )
        self._output = settings.answers.output or _default_output(job)
        check_output(self._output, self._prompts, sources.names, job.run, job.folder.path)

    def score(self) -> dict[str, Any]:
        from loftshard.data.match import is_match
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
        references = [prompt.reference or "" for prompt in prompts]
        answers = generator.answer_all(encoded, references)
        matches = cut = 0
        with writing_rows(self._output) as write:
            for prompt, reference, answer in zip(prompts, references, answers, strict=True):
                match = is_match(answer, generator.reader.reference(reference))
                write({**prompt.as_json(), "reference": prompt.reference, **answer.as_json(), "match": match})
                matches, cut = matches + match, cut + (not answer.finished)
        warn_of_cut_answers(cut, len(prompts), self._settings.answers.max_new_tokens)
        counts = {"matches": matches, "prompts": len(prompts), "cut_short": cut}
        return {"exact_match": matches / len(prompts), **counts, "answers": str(self._output)}


def _default_output(job: EvalJob) -> Path:
    """Named for the data and the step, so that the two sides of a comparison do not replace each other."""
    data = (
        "+".join(re.sub(r"[^\w.-]+", "-", Path(name).stem)[:40] for name in job.settings.data[:4])
        or "held-out"
    )
    data += "-original" * (job.settings.weights.base == ORIGINAL)
    if job.run is None:
        refuse_links(Path(), [name := f"answers-{data}-untrained.jsonl"])
        return Path(name)
    return job.run.path / f"answers-{data}-step-{job.run.step_number(job.step)}.jsonl"
