"""Records as prompts to answer: with the reference answer if they have one, or from a file that has none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.images.image import digest_of
from loftshard.data.record import (
    IMAGES,
    Chat,
    Message,
    Pair,
    Preference,
    Record,
    Task,
    Text,
    content_parts,
    record_images,
)
from loftshard.data.schema import marks
from loftshard.data.schema.cells import cell_text, is_missing
from loftshard.data.schema.columns import Columns
from loftshard.data.schema.images import without_embedded
from loftshard.data.schema.layouts import CHATS, PAIRS, TEXT, Layout, listed, plain_name
from loftshard.data.settings import RecordSettings

_NO_ANSWER = "\0"  # a column that no file has
_SAID_COLUMNS = ("completion", "response", "output")
# A task's reference is the first of these that it has.
ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reference", *_SAID_COLUMNS)


@dataclass(frozen=True)
class Prompt:
    record: Pair | Chat  # A pair's completion is empty, and a chat ends where the answer would start.
    reference: str | None = None

    def with_system(self, text: str | None) -> "Prompt":
        """A record's own system prompt comes first."""
        record = self.record
        if text and isinstance(record, Pair) and not record.system.strip():
            return replace(self, record=replace(record, system=text))
        if text and isinstance(record, Chat) and record.messages[0]["role"] not in ("system", "developer"):
            messages = ({"role": "system", "content": text}, *record.messages)
            return replace(self, record=replace(record, messages=messages))
        return self

    def as_json(self) -> dict[str, Any]:
        if isinstance(self.record, Chat):
            return {"prompt": list(map(_as_json, self.record.messages))}
        return {
            **({"system": self.record.system} if self.record.system else {}),
            "prompt": self.record.prompt,
        }


def _as_json(message: Message) -> dict[str, Any]:
    """An image is a part that has its path or, if the record held it, its hash."""
    if IMAGES not in message:
        return dict(message)
    images, parts = iter(message[IMAGES]), content_parts(message)
    for part in (part for part in parts if part["type"] == "image"):
        source = (image := next(images)).source
        part |= (
            {"path": str(source)}
            if isinstance(source, Path)
            else {"sha256": image.digest or digest_of(image.read())}
        )
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def with_reference(record: Record) -> Prompt | None:
    """The record's last answer in words, and all that stands before it. Of a preference pair, the chosen one."""
    if isinstance(record, Task):
        return Prompt(record.prompt, record.reference) if record.reference else None
    if isinstance(record, Preference):
        return with_reference(record.chosen)
    if isinstance(record, Pair) and record.prompt.strip() and record.completion.strip():
        return Prompt(replace(record, completion=""), record.completion)
    if isinstance(record, Chat):
        for index in reversed(record.learned):
            answer = record.messages[index]
            if index and answer["content"].strip() and "tool_calls" not in answer:
                return Prompt(
                    replace(record, messages=record.messages[:index], learned=()), answer["content"]
                )
    return None


def unanswered(record: Record) -> Prompt | None:
    """A record of `PromptColumns`. A chat's closing answer is left out, to be written anew."""
    if isinstance(record, Text):
        record = Pair(record.text, "", where=record.where)
    if isinstance(record, Pair) and record.prompt.strip():
        return Prompt(record)
    if isinstance(record, Chat):
        asked = [index for index, message in enumerate(record.messages) if message["role"] != "assistant"]
        return (
            Prompt(replace(record, messages=record.messages[: asked[-1] + 1], learned=())) if asked else None
        )
    return None


class PromptColumns(Columns):
    """Training's layouts, without their answers."""

    _first_fit_serves = True

    def __init__(self, settings: RecordSettings, report: Callable[[str], None]) -> None:
        super().__init__(settings, report, to_learn=False)
        if settings.prompt_column:
            self._layouts = (Layout(prompt=settings.prompt_column),)
        elif not settings.maps_columns:
            prompts = dict.fromkeys(replace(layout, completion=None) for layout in PAIRS)
            self._layouts = (*CHATS, *prompts, TEXT)

    def unknown(self, names: Any, where: str) -> UserError:
        if self._mapped:
            return super().unknown(names, where)
        return UserError(
            f"{where}: the columns are {listed(names) or 'none'}, but expected `prompt`, `question`, `instruction`, "
            "`messages` or `text`. Name your own with --prompt-column."
        )

    def _record(self, layout: Layout, where: str, cells: Mapping[str, Any]) -> Record:
        if layout.prompt:
            layout, cells = replace(layout, completion=_NO_ANSWER), {**cells, _NO_ANSWER: ""}
        return super()._record(layout, where, cells)


class TaskColumns(PromptColumns):
    """A prompt, and every other column as it is. No column drops a row: a `label` is for the rewards.

    But an answer for SFT is no reference if the file marks it as bad.
    """

    def __init__(self, settings: RecordSettings, report: Callable[[str], None]) -> None:
        super().__init__(settings, report)
        self._answer_column, self._matches_answers = settings.completion_column, settings.matches_answers

    def useful(self, names: Sequence[str], where: str) -> list[str]:
        super().useful(names, where)  # It refuses a table with no prompts.
        return list(names)

    def record(self, where: str, cells: Mapping[str, Any]) -> Record:
        unmarked = {name: cell for name, cell in cells.items() if plain_name(name) not in marks.RECORD_KEYS}
        record = super().record(where, unmarked)
        if not (prompt := unanswered(record)):
            return Text("", where)
        reference, is_said = self._reference(where, cells)
        if isinstance(record, Chat) and isinstance(prompt.record, Chat):
            closing = record.messages[len(prompt.record.messages) :]
            if closing[1:] and not closing[-1]["content"]:  # The last is the empty one of `_record`.
                raise UserError(
                    f"{where}: the prompt ends in a message of the assistant's, and a completion starts a new one. "
                    "Remove that message."
                )
            if not reference and len(record.messages) - 1 in record.learned:
                reference, is_said = record.messages[-1]["content"], True
        if is_said and reference and self._is_marked(where, cells):
            reference = ""
        columns = {name: cell for name, cell in cells.items() if name != "prompt"}
        columns = without_embedded(columns) if record_images(record) else columns
        return Task(prompt.record, reference if reference.strip() else None, columns)

    def _is_marked(self, where: str, cells: Mapping[str, Any]) -> bool:
        """As a bad answer. A mark that is in doubt matters only if a match with that answer is rewarded."""
        given = [
            (name, plain_name(name), cell)
            for name, cell in cells.items()
            if not (is_missing(cell) or cell == "")
        ]
        for name, plain, cell in given if self._matches_answers else ():
            if plain in marks.VERDICTS:
                self._verdicts.add(name, plain, cell, where)
        return any(
            plain in marks.RECORD_KEYS and marks.rejects_record(plain, cell) for _, plain, cell in given
        )

    def _reference(self, where: str, cells: Mapping[str, Any]) -> tuple[str, bool]:
        """And whether it is an answer for SFT. An unnamed column that holds no text is only for the user's rewards."""
        spelled = {plain_name(name): name for name in cells}
        if wanted := self._answer_column:
            if plain_name(wanted) not in spelled:
                raise UserError(
                    f"{where}: expected `{wanted}`, but the columns are {listed(cells)}. Check --completion-column."
                )
            return cell_text(cells[spelled[plain_name(wanted)]], wanted, where), False
        for name in filter(None, map(spelled.get, ANSWER_COLUMNS)):
            if not (is_missing(cells[name]) or isinstance(cells[name], list | Mapping | bytes)):
                return cell_text(cells[name], name, where), plain_name(name) in _SAID_COLUMNS
        return "", False

    def _report_unused(self, *_: Any, **__: Any) -> None:
        """The rewards get them all."""
