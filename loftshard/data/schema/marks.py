"""The marks by which a file says that a record, a turn or a part of one is not to be learned."""

from collections.abc import Iterable, Mapping
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Span
from loftshard.data.schema.cells import cell_list, is_missing

# OpenAI's `weight`, Axolotl's `train` and `training`, ms-swift's `loss` and `loss_scale`, XTuner's `loss` and
# `output_with_loss`, and LLaMA-Factory's `loss_weight`.
_KEYS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight", "loss_mask", "output_with_loss")
_INVERSE_KEY = "masked"  # torchtune's
LABEL = "label"
RECORD_KEYS = (*_KEYS, LABEL, "kto_tag")
CONTENT_DETAILS = ("train_detail", "training_detail")
REASONING_DETAILS = ("reasoning_train_detail", "reasoning_training_detail")
_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def truth(value: Any) -> bool | None:
    """True or false, as JSON or a table spells them; None for anything else."""
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def take_mark(fields: dict[str, Any], where: str) -> bool:
    """Remove a turn's or a part's marks from it, and say whether they allow it to be learned."""
    learned = not (LABEL in fields and rejects_record(LABEL, fields[LABEL], False))
    for key in [key for key in fields if key in _KEYS or key == _INVERSE_KEY]:
        if is_missing(value := fields.pop(key)):
            continue
        if (mark := truth(value)) is None:
            raise UserError(f"{where}: `{key}` is {value!r}. Use 1 to learn the turn, or 0 to skip it.")
        learned &= mark != (key == _INVERSE_KEY)
    return learned


def spread_marks(fields: dict[str, Any], parts: list[dict[str, Any]], where: str) -> None:
    """Move ms-swift's lists of marks from a turn to its parts."""
    for key in [key for key in _KEYS if isinstance(fields.get(key), list)]:
        if len(listed := fields.pop(key)) != len(parts):
            raise UserError(
                f"{where}: `{key}` has {len(listed)} marks for {len(parts)} parts of the content. Give one for each."
            )
        for part, mark in zip(parts, listed, strict=True):
            part[key] = mark


def rejects_record(key: str, value: Any, is_plain_text: bool) -> bool:
    """A `label` is often a class. It marks a bad answer only as the word false, and plain text has no answer."""
    if key == LABEL:
        return not is_plain_text and str(value).strip().lower() == "false"
    return truth(value) is False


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
