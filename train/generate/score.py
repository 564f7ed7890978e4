"""`train eval --generate`: answer each prompt greedily, write the answers, and match them with the references."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from loftshard.base.console import note, warn
from loftshard.base.errors import UserError
from loftshard.data.prompts import with_reference
from loftshard.run.adapter import find_weights, step_of
from loftshard.run.folder import trained_settings
from loftshard.run.settings import BEST, EvalSettings
from loftshard.run.sources import data_sources
from train.generate.files import check_output, collect_prompts, writing_rows
from train.generate.match import is_match


class Scorer:
    """Made before the loss is computed, so that data with no prompts or a bad --output is refused at once."""

    def __init__(self, settings: EvalSettings) -> None:
        if settings.run and settings.step == BEST:  # once: a run that is still training may find a better one
            settings = replace(settings, step=str(step_of(find_weights(settings.run, BEST))))
            note(f"Using step {settings.step}, the best checkpoint of {settings.run}.")
        self.settings, (sources,) = settings, data_sources(settings)
        trained_with = trained_settings(settings.run).get("objective")
        records = itertools.chain(*sources.records(sources.with_objective(settings, trained_with)))
        self._prompts = collect_prompts(
            records, with_reference, ", ".join(sources.names), "a prompt and an answer"
        )
        self._output = settings.output or _default_output(settings)
        check_output(self._output, sources.names)

    def score(self) -> dict[str, Any]:
        from train.generate.generator import Generator

        generator, prompts, encoded, refusals = Generator(self.settings), [], [], []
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
        if cut:
            warn(f"{cut:,} of {len(prompts):,} answers were cut short. Raise --max-new-tokens.")
        counts = {"matches": matches, "prompts": len(prompts), "cut_short": cut}
        return {"exact_match": matches / len(prompts), **counts, "answers": str(self._output)}


def _default_output(settings: EvalSettings) -> Path:
    """Named for the data and the step, so that the two sides of a comparison do not replace each other."""
    data = (
        "+".join(re.sub(r"[^\w.-]+", "-", Path(name).stem)[:40] for name in settings.data[:4]) or "held-out"
    )
    if settings.run is None:
        return Path(f"answers-{data}-untrained.jsonl")
    return settings.run / f"answers-{data}-step-{step_of(find_weights(settings.run, settings.step))}.jsonl"
