"""Recognise what a row's columns mean, and make a record of it."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Chat, Pair, Record, Segments, Text, Unlearned
from loftshard.data.schema import marks, media, preference
from loftshard.data.schema.cells import cell_list, cell_object, cell_text, is_missing
from loftshard.data.schema.messages import Turn, cell_messages, is_turn, parse_if_messages
from loftshard.data.schema.tools import link_calls, wrapped_tools
from loftshard.data.settings import RecordSettings, check_template_arguments

_FLAGS = "--text-column, --messages-column, or --prompt-column and --completion-column"
# Records whose keys are data, such as ids, would otherwise give a note each.
_MOST_UNUSED_NOTES = 20


@dataclass(frozen=True)
class Layout:
    """The column that plays each part. `input` and the fields below it may be absent from a file."""

    text: str | None = None
    messages: str | None = None
    segments: str | None = None
    prompt: tuple[str, ...] = ()
    completion: str | None = None
    rejected: str | None = None  # the other answer of a preference pair
    input: str | None = None
    context: str | None = None
    history: str | None = None
    system: str | None = "system"
    tools: str | None = "tools"
    functions: str | None = "functions"
    arguments: str | None = "chat_template_kwargs"
    thinking: str | None = "enable_thinking"

    @functools.cached_property
    def required(self) -> tuple[str, ...]:
        parts = (self.text, self.messages, self.segments, *self.prompt, self.completion, self.rejected)
        return tuple(name for name in parts if name)

    @functools.cached_property
    def optional(self) -> tuple[str, ...]:
        parts = (self.input, self.context, self.history, self.system, self.tools, self.functions)
        return tuple(name for name in (*parts, self.arguments, self.thinking) if name)

    def prompt_text(self, cells: Mapping[str, Any], where: str) -> str:
        columns = filter(None, (*self.prompt, self.input, self.context))
        parts = (cell_text(cells[column], column, where) for column in columns)
        return "\n\n".join(part for part in parts if part.strip())


_TEXT = Layout(text="text", system=None, tools=None, functions=None, arguments=None, thinking=None)
_SEGMENTS = replace(_TEXT, text=None, segments="segments")
ALPACA = Layout(
    prompt=("instruction",), completion="output", input="input", context="context", history="history"
)
PAIRS = (
    Layout(prompt=("prompt",), completion="completion"),
    Layout(prompt=("prompt",), completion="response"),
    Layout(prompt=("question",), completion="answer"),
    replace(ALPACA, completion="response"),
    ALPACA,
)
CHATS = tuple(Layout(messages=name) for name in ("messages", "conversations", "conversation"))


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Question `, `QUESTION` and `question` are one name; so are `my_text` and `My text`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", name).strip().casefold().replace(" ", "_")


def listed(names: Iterable[str]) -> str:
    shown = [f"`{name.strip()[:40]}`" for name in names]
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "")


class Columns:
    """The layouts that the settings allow. Each row is matched alone, so a file may mix them.

    `report` takes the notes for the user on what is skipped.
    """

    _first_fit_serves = False  # of several layouts that fit a row; or else the row is ambiguous

    def __init__(self, settings: RecordSettings, report: Callable[[str], None]) -> None:
        self.report = report
        self._reported_unused: set[str] = set()
        self._unused_notes = 0
        self._mapped = settings.maps_columns
        self._reported: set[str] = set()
        self.chat_column = settings.messages_column or "messages"
        self._layouts: tuple[Layout, ...] = (*CHATS, *PAIRS, _TEXT, _SEGMENTS)
        if settings.text_column:
            self._layouts = (replace(_TEXT, text=settings.text_column),)
        elif settings.messages_column:
            self._layouts = (Layout(messages=settings.messages_column),)
        elif settings.prompt_column and settings.completion_column:
            self._layouts = (Layout(prompt=settings.prompt_column, completion=settings.completion_column),)
        elif settings.prompt_column:
            answers = dict.fromkeys(pair.completion for pair in PAIRS)
            self._layouts = tuple(Layout(prompt=settings.prompt_column, completion=name) for name in answers)
        elif settings.completion_column:
            prompts = {pair.prompt: pair for pair in PAIRS}.values()
            self._layouts = tuple(replace(pair, completion=settings.completion_column) for pair in prompts)
        self._matches = functools.lru_cache(maxsize=256)(self._match)
        self._signals = functools.lru_cache(maxsize=256)(_signals)

    def recognises(self, names: Iterable[str]) -> bool:
        present = set(map(plain_name, names))
        return any(present.issuperset(map(plain_name, layout.required)) for layout in self._layouts)

    def is_message(self, item: Any) -> bool:
        return is_turn(item)

    def required(self, names: Sequence[str], where: str) -> Sequence[str]:
        return self.layout(names, where).required

    def useful(self, names: Sequence[str], where: str) -> list[str]:
        """Those of a table's columns that are worth reading."""
        if not self.recognises(names):
            raise self.unknown(names, where)
        wanted = {plain_name(name) for layout in self._layouts for name in layout.required + layout.optional}
        signals = self._signals(tuple(names))
        useful = [name for name in names if plain_name(name) in wanted or name in signals]
        if len(set(useful)) < len(useful):
            raise UserError(f"{where}: two of the columns {listed(useful)} have one name. Rename one.")
        self._report_unused(names, [name for name in useful if name not in signals], where, useful)
        return useful

    def unknown(self, names: Sequence[str], where: str) -> UserError:
        signals = self._signals(tuple(names))
        if not self._mapped and (pair := preference.columns_of({plain_name(name): name for name in names})):
            return preference.refusal(pair, where)
        if held := [name for name, plain in signals.items() if plain in media.COLUMNS and not self._mapped]:
            return media.refusal(where, f"`{held[0]}`", signals[held[0]])
        found = f"the columns are {listed(names)}" if names else "the record is empty"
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
        layout = self._choose(found, where, cells)
        held = names if cells is None else [name for name in names if not is_missing(cells[name])]
        read = [
            name
            for name, plain in self._signals(tuple(names)).items()
            if plain != marks.LABEL or (cells and marks.rejects_record(plain, cells[name], bool(layout.text)))
        ]
        self._report_unused(held, layout.required + layout.optional, where, read)
        return layout

    def _choose(self, found: list[Layout], where: str, cells: Mapping[str, Any] | None) -> Layout:
        if len(found) > 1 and cells is not None:
            # Data sets that were joined have every column, with nulls in those that a row does not use.
            filled = [each for each in found if not any(is_missing(cells[n]) for n in each.required)]
            found = filled or found[:1]
        if len(found) > 1 and not self._first_fit_serves:
            choices = " or ".join(" with ".join(f"`{name}`" for name in each.required) for each in found)
            raise UserError(f"{where}: it is ambiguous whether to learn {choices}. Choose with {_FLAGS}.")
        return found[0]

    def _report_unused(
        self, names: Sequence[str], used: Sequence[str], where: str, read: Sequence[str] = ()
    ) -> None:
        """Once for each: a column that was left out may be one that the user meant to train on."""
        unused = [
            n for n in names if n.strip() and n not in (*used, *read) and n not in self._reported_unused
        ]
        if unused and self._unused_notes < _MOST_UNUSED_NOTES:
            self._reported_unused.update(unused)
            self._unused_notes += 1
            self.report(f"{where}: using {listed(used)}, and not {listed(unused)}.")

    def _match(self, names: tuple[str, ...]) -> list[Layout]:
        def spelled(wanted: str | None) -> str | None:
            same = [name for name in names if wanted and plain_name(name) == plain_name(wanted)]
            if len(same) > 1 and not (self._mapped and same.count(wanted or "") == 1):
                raise UserError(f"the columns {listed(same)} have the same name. Rename all but one.")
            return wanted if len(same) > 1 else next(iter(same), None)

        present = set(map(plain_name, names))
        fitting = [each for each in self._layouts if present.issuperset(map(plain_name, each.required))]
        # The original Alpaca's `text` only repeats its other columns.
        if ALPACA in fitting and _TEXT in fitting:
            fitting.remove(_TEXT)
        if _SEGMENTS in fitting[1:]:  # Transcripts have their `text`, and `segments` of it.
            fitting.remove(_SEGMENTS)
        return [
            Layout(
                prompt=tuple(spelled(name) or name for name in each.prompt),
                **{part: spelled(name) for part, name in asdict(each).items() if part != "prompt"},
            )
            for each in fitting
        ]

    def record(self, where: str, cells: Mapping[str, Any]) -> Record:
        layout = self.layout(tuple(cells), where, cells)
        signals = {
            plain: name
            for name, plain in self._signals(tuple(cells)).items()
            if name not in layout.required and not is_missing(cells[name])
        }
        if not signals:
            return self._record(layout, where, cells)
        for plain, name in signals.items():
            if plain in media.COLUMNS and media.holds_any(cells[name]):
                raise media.refusal(where, f"`{name}`", plain)
        record = self._record(layout, where, cells)
        self._check_preference(record, layout, where, cells)
        for plain, name in signals.items():
            if plain in marks.RECORD_KEYS and marks.rejects_record(plain, cells[name], bool(layout.text)):
                self._report_once(
                    where,
                    f"`{name}` marks this record as not to be learned, so it is dropped, like any other such.",
                )
                return Unlearned(where)
            if plain == marks.LABEL and cells[name] in (0, "0") and not layout.text:
                self._report_once(
                    where,
                    f"`{name}` is 0, which is taken as a class: the answer is learned. For a bad one, write false.",
                )
        return record

    def _check_preference(self, record: Record, layout: Layout, where: str, cells: Mapping[str, Any]) -> None:
        """Of a pair, only one answer is read here: say so, or refuse a row in which that is not the record's own."""
        if pair := preference.columns_of({plain_name(name): name for name in cells}):
            if isinstance(record, Chat) and record.messages and record.messages[-1]["role"] != "assistant":
                raise preference.refusal(pair, where)
            self._report_once(where, preference.note(pair, listed(layout.required)))

    def _report_once(self, where: str, note: str) -> None:
        if note not in self._reported:
            self._reported.add(note)
            self.report(f"{where}: {note}")

    def _record(self, layout: Layout, where: str, cells: Mapping[str, Any]) -> Record:
        def text(column: str | None) -> str:
            return cell_text(cells[column], column, where) if column else ""

        def items(column: str | None) -> list[Any]:
            return cell_list(cells[column], column, where) if column else []

        def turns(column: str, role: str) -> list[Turn]:
            value = parse_if_messages(cells[column], column, where)
            if isinstance(value, Mapping):
                value = [value]
            messages = value if isinstance(value, list) else [{"role": role, "content": value}]
            return cell_messages(messages, column, where)

        def pass_over(column: str | None) -> None:
            if column and cells[column]:
                used = [name for name in layout.required + layout.optional if name != column]
                self._report_unused([column], used, where)

        def chat(turns: list[Turn]) -> Chat | Unlearned:
            if system.strip() and turns:
                first = turns[0].message
                own = first["content"].strip() if first["role"] == "system" else None
                if not own:
                    turns = [Turn({"role": "system", "content": system}), *turns[own is not None :]]
                elif own != system.strip():
                    pass_over(layout.system)
            learned = tuple(index for index, turn in enumerate(turns) if turn.learned)
            if not learned and any(turn.marked for turn in turns):
                return Unlearned(where)
            for key in (
                key for index in learned for key, value in turns[index].message.items() if value is False
            ):
                self._report_once(
                    where, f"an answer's `{key}` is false, but it is learned. To skip one, write `weight: 0`."
                )
            tools = wrapped_tools(items(layout.tools) or items(layout.functions), where)
            return Chat(link_calls([turn.message for turn in turns]), learned, tools, where, arguments)

        if layout.text:
            return Text(text(layout.text), where)
        if layout.segments:
            return _segments(items(layout.segments), where)
        system = "" if layout.system in layout.required else text(layout.system)
        arguments = _template_arguments(layout, cells, where)
        if layout.messages:
            return chat(cell_messages(cells[layout.messages], layout.messages, where))
        assert layout.completion is not None
        first, *others = layout.prompt
        if not others and _holds_messages(parse_if_messages(cells[first], first, where)):
            given = [Turn(turn.message) for turn in turns(first, "user")]
            return chat(given + turns(layout.completion, "assistant"))
        prompt, completion = layout.prompt_text(cells, where), text(layout.completion)
        if history := items(layout.history):
            return chat(cell_messages(exchanges([*history, [prompt, completion]], where), "history", where))
        for column in (layout.tools, layout.functions):
            if column not in layout.required:
                pass_over(column)
        # A `completion` goes on from its `prompt` exactly as typed; an answer starts a new line.
        as_typed = [plain_name(name) for name in layout.required] == ["prompt", "completion"]
        apart = as_typed or prompt[-1:].isspace() or completion[:1].isspace()
        return Pair(prompt, completion, "" if apart else "\n", system, where, arguments)


def _signals(names: tuple[str, ...]) -> dict[str, str]:
    """The columns that are not learned but decide whether a record is, with their plain names."""
    known = (*marks.RECORD_KEYS, *media.COLUMNS, *preference.COLUMNS)
    return {name: plain_name(name) for name in names if plain_name(name) in known}


def _template_arguments(layout: Layout, cells: Mapping[str, Any], where: str) -> dict[str, Any]:
    arguments = {}
    if layout.thinking and (thinking := marks.truth(cells[layout.thinking])) is not None:
        arguments["enable_thinking"] = thinking
    if layout.arguments:
        given = cell_object(cells[layout.arguments], layout.arguments, where)
        check_template_arguments(given, where)
        arguments |= {name: value for name, value in given.items() if value is not None}
    return arguments


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def exchanges(pairs: list[Any], where: str) -> list[dict[str, Any]]:
    """Alpaca's `history` as messages."""
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{where}: `history` must be a list of [prompt, answer] pairs. Mend it.")
    roles = ("user", "assistant")
    return [{"role": r, "content": text} for pair in pairs for r, text in zip(roles, pair, strict=True)]


def _segments(items: list[Any], where: str) -> Segments | Unlearned:
    segments = []
    for item in items:
        label = marks.truth(item.get("label")) if isinstance(item, Mapping) and "text" in item else None
        if label is None:
            raise UserError(
                f"{where}: each of `segments` needs a `text`, and a `label` of true or false. Add them."
            )
        segments.append((cell_text(item["text"], "text", where), label))
    is_marked = segments and not any(label for _, label in segments)
    return Unlearned(where) if is_marked else Segments(tuple(segments), where)
