"""The marks by which a file says that a record, a turn or a part of one is not to be learned."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Span
from loftshard.data.schema.cells import cell_list, is_missing

# OpenAI's `weight`, Axolotl's `train` and `training`, ms-swift's `loss` and `loss_scale`, XTuner's `loss` and
# `output_with_loss`, and LLaMA-Factory's `loss_weight`.
_KEYS = (
    *("weight", "train", "training", "loss", "loss_scale", "loss_weight", "loss_mask", "output_with_loss"),
    *("trainable", "learn", "compute_loss"),
)
_INVERSE_KEY = "masked"  # torchtune's
LABEL = "label"
RECORD_KEYS = (*_KEYS, LABEL, "kto_tag")
# Columns that may judge a record's answer.
VERDICTS = (
    *(LABEL, "correct", "is_correct", "correctness", "desirable", "is_desirable", "good", "is_good"),
    *("accepted", "is_accepted", "passed", "verdict", "reward", "score", "rating"),
    *(
        "thumbs",
        "thumbs_up",
        "liked",
        "approved",
        "is_approved",
        "helpful",
        "is_helpful",
        "feedback",
        "success",
    ),
)
CONTENT_DETAILS = ("train_detail", "training_detail")
REASONING_DETAILS = ("reasoning_train_detail", "reasoning_training_detail")
_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}

# Words for a verdict on an answer. A column with nothing else may be a class, or may mark the bad answers.
_BAD = (
    "0",
    "0.0",
    "-1",
    "-1.0",
    "false",
    "no",
    "bad",
    "wrong",
    "incorrect",
    "rejected",
    "undesirable",
    "down",
    "thumbs_down",
    "fail",
    "failed",
)
_GOOD = (
    "1",
    "1.0",
    "true",
    "yes",
    "good",
    "right",
    "correct",
    "chosen",
    "accepted",
    "desirable",
    "up",
    "thumbs_up",
    "pass",
    "passed",
)
# Flags that data sets and APIs put on an answer, and that say nothing against it when they are false.
_HARMLESS_FLAGS = (
    *("prefix", "partial", "refusal", "toxic", "redacted", "flagged", "deleted", "synthetic", "hidden"),
    *("error", "eot", "ipython", "truncated", "edited", "reasoning", "thinking", "thought"),
)


class Verdicts:
    """The values of a source's `VERDICTS` columns. Only the whole source shows if one has nothing but good and bad."""

    def __init__(self) -> None:
        self._graded: set[str] = set()
        self._first_bad: dict[str, str] = {}

    def add(self, column: str, plain: str, value: Any, where: str) -> None:
        word = str(value).strip().lower()
        if word not in (*_BAD, *_GOOD):
            self._graded.add(plain)
        elif word in _BAD and not (plain == LABEL and rejects_record(plain, value)):
            self._first_bad.setdefault(plain, f"{where}: `{column}` is {word}")

    def check(self) -> None:
        for first in (first for plain, first in self._first_bad.items() if plain not in self._graded):
            raise UserError(
                f"{first}, which may mark a bad answer or may be a class. If it marks a bad one, name the column "
                "`weight`, with 0 or false for those: they are then left out. If not, rename or remove the column."
            )


def truth(value: Any) -> bool | None:
    """True or false, as JSON or a table spells them; None for anything else."""
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def take_mark(fields: dict[str, Any], where: str) -> bool:
    """Remove a turn's or a part's marks from it, and say whether they allow it to be learned."""
    learned = truth(fields.get(LABEL)) is not False
    for key in [key for key in fields if key in _KEYS or key == _INVERSE_KEY]:
        if is_missing(value := fields.pop(key)):
            continue
        if (mark := truth(value)) is None:
            raise UserError(f"{where}: `{key}` is {value!r}. Use 1 to learn the turn, or 0 to skip it.")
        learned &= mark != (key == _INVERSE_KEY)
    return learned


def check_no_unknown_mark(fields: Mapping[str, Any], where: str) -> None:
    """Of an answer that is about to be learned, and from which the known marks have been taken."""
    for key, value in fields.items() if len(fields) > 2 else ():
        if re.search("skip|ignore|exclude", key):
            doubtful = truth(value) is True
        elif "mask" in key:
            doubtful = truth(value) is not None
        elif re.search("train|learn|loss|supervis", key):
            doubtful = truth(value) is False
        else:
            doubtful = value is False and key.removeprefix("is_") not in _HARMLESS_FLAGS
        if doubtful:
            raise UserError(
                f"{where}: `{key}` is {str(value).lower()}, which may mean that this answer is not to be learned. "
                "If it does, write `weight: 0` in its place. If it does not, remove it."
            )


def spread_marks(fields: dict[str, Any], parts: list[dict[str, Any]], where: str) -> None:
    """Move ms-swift's lists of marks from a turn to its parts."""
    for key in [key for key in _KEYS if isinstance(fields.get(key), list)]:
        if len(listed := fields.pop(key)) != len(parts):
            raise UserError(
                f"{where}: `{key}` has {len(listed)} marks for {len(parts)} parts of the content. Give one for each."
            )
        for part, mark in zip(parts, listed, strict=True):
            part[key] = mark


def rejects_record(key: str, value: Any) -> bool:
    """A `label` is often a class, so it marks a bad answer only as the word false."""
    return str(value).strip().lower() == "false" if key == LABEL else truth(value) is False


def take_details(fields: dict[str, Any], keys: Iterable[str], text: str, where: str) -> list[Span]:
    """Remove Axolotl's ranges, whose ends are inclusive. Return the spans of `text` outside those to be learned."""
    learned, given = [], False
    for key in keys:
        for detail in cell_list(fields.pop(key, None), key, where):
            detail = dict(detail) if isinstance(detail, Mapping) else {}
            start, end = detail.get("begin_offset"), detail.get("end_offset")
            if not (
                isinstance(start, int) and isinstance(end, int) and 0 <= start <= end and start < len(text)
            ):
                raise UserError(
                    f"{where}: each of `{key}` needs a `begin_offset` and an `end_offset` within the text's "
                    f"{len(text):,} characters. Mend them."
                )
            given = True
            if take_mark(detail, where):
                learned.append((start, end + 1))
    spans, done = [], 0
    for start, end in [*sorted(learned), (len(text), len(text))] if given else ():
        if start > done:
            spans.append((done, start))
        done = max(done, end)
    return spans
