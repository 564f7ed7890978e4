"""Recognise what a row's columns mean, and make a record of it."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.data.record import Chat, Pair, Record, Text
from prep.data.schema.messages import cell_list, cell_messages, cell_text, is_missing, parse_if_messages
from prep.data.settings import RecordSettings
from prep.errors import UserError

_FLAGS = "--text-column, --messages-column, or --prompt-column and --completion-column"
# Records whose keys are data, such as ids, would otherwise give a note each.
_MOST_UNUSED_NOTES = 20


@dataclass(frozen=True)
class Layout:
    """The column that plays each part. `input` and the fields below it may be absent from a file."""

    text: str | None = None
    messages: str | None = None
    prompt: tuple[str, ...] = ()
    completion: str | None = None
    input: str | None = None
    context: str | None = None
    history: str | None = None
    system: str | None = "system"
    tools: str | None = "tools"

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name in (self.text, self.messages, *self.prompt, self.completion) if name)

    @property
    def optional(self) -> tuple[str, ...]:
        return tuple(
            name for name in (self.input, self.context, self.history, self.system, self.tools) if name
        )


_TEXT = Layout(text="text", system=None, tools=None)
_ALPACA = Layout(
    prompt=("instruction",), completion="output", input="input", context="context", history="history"
)
_PAIRS = (
    Layout(prompt=("prompt",), completion="completion"),
    Layout(prompt=("prompt",), completion="response"),
    Layout(prompt=("question",), completion="answer"),
    replace(_ALPACA, completion="response"),
    _ALPACA,
)
_CHATS = tuple(Layout(messages=name) for name in ("messages", "conversations", "conversation"))


def _plain(name: str) -> str:
    """`Question `, `QUESTION` and `question` are one name; so are `my_text` and `My text`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", name).strip().casefold()


def _listed(names: Iterable[str]) -> str:
    shown = [f"`{name.strip()[:40]}`" for name in names]
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "")


class Columns:
    """The layouts that the settings allow. Each row is matched alone, so a file may mix them.

    `report` takes the notes for the user on what is skipped.
    """

    def __init__(self, settings: RecordSettings, report: Callable[[str], None]) -> None:
        self.report = report
        self._reported_unused: set[str] = set()
        self._unused_notes = 0
        self._mapped = settings.maps_columns
        self._layouts: tuple[Layout, ...] = (*_CHATS, *_PAIRS, _TEXT)
        if settings.text_column:
            self._layouts = (replace(_TEXT, text=settings.text_column),)
        elif settings.messages_column:
            self._layouts = (Layout(messages=settings.messages_column),)
        elif settings.prompt_column and settings.completion_column:
            self._layouts = (Layout(prompt=settings.prompt_column, completion=settings.completion_column),)
        elif settings.prompt_column:
            answers = dict.fromkeys(pair.completion for pair in _PAIRS)
            self._layouts = tuple(Layout(prompt=settings.prompt_column, completion=name) for name in answers)
        elif settings.completion_column:
            prompts = {pair.prompt: pair for pair in _PAIRS}.values()
            self._layouts = tuple(replace(pair, completion=settings.completion_column) for pair in prompts)
        self._matches = functools.lru_cache(maxsize=256)(self._match)

    def recognises(self, names: Iterable[str]) -> bool:
        present = set(map(_plain, names))
        return any(present.issuperset(map(_plain, layout.required)) for layout in self._layouts)

    def useful(self, names: Sequence[str], where: str) -> list[str]:
        """Those of a table's columns that are worth reading."""
        if not self.recognises(names):
            raise self.unknown(names, where)
        wanted = {_plain(name) for layout in self._layouts for name in layout.required + layout.optional}
        useful = [name for name in names if _plain(name) in wanted]
        if len(set(useful)) < len(useful):
            raise UserError(f"{where}: two of the columns {_listed(useful)} have one name. Rename one.")
        self._report_unused(names, useful, where)
        return useful

    def unknown(self, names: Sequence[str], where: str) -> UserError:
        found = f"the columns are {_listed(names)}" if names else "the record is empty"
        if self._mapped:
            wanted = " or ".join(" with ".join(f"`{n}`" for n in each.required) for each in self._layouts)
            return UserError(f"{where}: expected {wanted}, but {found}. Check the names in the column flags.")
        return UserError(
            f"{where}: {found}, but expected `text`, `prompt` and `completion`, `question` and `answer`, "
            f"`instruction` and `output`, `messages` or `conversations`. Name your own with {_FLAGS}."
        )

    def layout(self, names: Sequence[str], where: str, cells: Mapping[str, Any] | None = None) -> Layout:
        """The one layout that fits, with the names spelled as the file spells them."""
        try:
            found = self._matches(tuple(names))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not found:
            raise self.unknown(names, where)
        if len(found) > 1 and cells is not None:
            # Data sets that were joined have every column, with nulls in those that a row does not use.
            filled = [each for each in found if not any(is_missing(cells[n]) for n in each.required)]
            found = filled or found[:1]
        if len(found) > 1:
            choices = " or ".join(" with ".join(f"`{name}`" for name in each.required) for each in found)
            raise UserError(f"{where}: it is ambiguous whether to learn {choices}. Choose with {_FLAGS}.")
        held = names if cells is None else [name for name in names if not is_missing(cells[name])]
        self._report_unused(held, found[0].required + found[0].optional, where)
        return found[0]

    def _report_unused(self, names: Sequence[str], used: Sequence[str], where: str) -> None:
        """Once for each: a column that was left out may be one that the user meant to train on."""
        unused = [n for n in names if n.strip() and n not in used and n not in self._reported_unused]
        if unused and self._unused_notes < _MOST_UNUSED_NOTES:
            self._reported_unused.update(unused)
            self._unused_notes += 1
            self.report(f"{where}: using {_listed(used)}, and not {_listed(unused)}.")

    def _match(self, names: tuple[str, ...]) -> list[Layout]:
        def spelled(wanted: str | None) -> str | None:
            same = [name for name in names if wanted and _plain(name) == _plain(wanted)]
            if len(same) > 1 and not (self._mapped and same.count(wanted or "") == 1):
                raise UserError(f"the columns {_listed(same)} have the same name. Rename all but one.")
            return wanted if len(same) > 1 else next(iter(same), None)

        present = set(map(_plain, names))
        fitting = [each for each in self._layouts if present.issuperset(map(_plain, each.required))]
        # The original Alpaca's `text` only repeats its other columns.
        if _ALPACA in fitting and _TEXT in fitting:
            fitting.remove(_TEXT)
        return [
            Layout(
                prompt=tuple(spelled(name) or name for name in each.prompt),
                **{part: spelled(name) for part, name in vars(each).items() if part != "prompt"},
            )
            for each in fitting
        ]

    def record(self, where: str, cells: Mapping[str, Any]) -> Record:
        layout = self.layout(tuple(cells), where, cells)

        def text(column: str | None) -> str:
            return cell_text(cells[column], column, where) if column else ""

        def listed(column: str | None) -> list[Any]:
            return cell_list(cells[column], column, where) if column else []

        def turns(column: str, role: str) -> list[tuple[dict[str, Any], bool]]:
            value = parse_if_messages(cells[column], column, where)
            messages = value if isinstance(value, list) else [{"role": role, "content": value}]
            return cell_messages(messages, column, where)

        def pass_over(column: str | None) -> None:
            used = [name for name in layout.required + layout.optional if name != column]
            self._report_unused([column] if column and cells[column] else [], used, where)

        def chat(messages: list[tuple[dict[str, Any], bool]]) -> Chat:
            if system.strip() and messages:
                own = messages[0][0]["content"].strip() if messages[0][0]["role"] == "system" else None
                if not own:
                    messages = [({"role": "system", "content": system}, False), *messages[own is not None :]]
                elif own != system.strip():
                    pass_over(layout.system)
            learned = tuple(index for index, (_, is_learned) in enumerate(messages) if is_learned)
            return Chat(
                tuple(message for message, _ in messages), learned, tuple(listed(layout.tools)), where
            )

        if layout.text:
            return Text(text(layout.text), where)
        system = "" if layout.system in layout.required else text(layout.system)
        if layout.messages:
            return chat(cell_messages(cells[layout.messages], layout.messages, where))
        assert layout.completion is not None
        first, *others = layout.prompt
        if not others and _holds_messages(parse_if_messages(cells[first], first, where)):
            given = [(message, False) for message, _ in turns(first, "user")]
            return chat(given + turns(layout.completion, "assistant"))
        prompt = "\n\n".join(
            part for part in map(text, (*layout.prompt, layout.input, layout.context)) if part.strip()
        )
        completion = text(layout.completion)
        if history := listed(layout.history):
            return chat(_exchanges([*history, [prompt, completion]], where))
        if layout.tools not in layout.required:
            pass_over(layout.tools)
        # A `completion` goes on from its `prompt` exactly as typed; an answer starts a new line.
        as_typed = [_plain(name) for name in layout.required] == ["prompt", "completion"]
        apart = as_typed or prompt[-1:].isspace() or completion[:1].isspace()
        return Pair(prompt, completion, "" if apart else "\n", system, where)


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _exchanges(pairs: list[Any], where: str) -> list[tuple[dict[str, Any], bool]]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{where}: `history` must be a list of [prompt, answer] pairs. Mend it.")
    roles = ("user", "assistant")
    messages = [{"role": r, "content": text} for pair in pairs for r, text in zip(roles, pair, strict=True)]
    return cell_messages(messages, "history", where)
