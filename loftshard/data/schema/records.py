"""Make a record of a row whose layout is known, with all that its answer rests on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Chat, Pair, Record, Segments, Text, Unlearned
from loftshard.data.schema import marks
from loftshard.data.schema.cells import cell_list, cell_object, cell_text, is_missing
from loftshard.data.schema.layouts import Layout, plain_name
from loftshard.data.schema.messages import Turn, cell_messages, parse_if_messages
from loftshard.data.schema.tools import link_calls, wrapped_tools
from loftshard.data.settings import check_template_arguments


@dataclass
class RowReader:
    layout: Layout
    where: str
    cells: Mapping[str, Any]
    report: Callable[[str, str], None]  # takes the place and a note

    def record(self) -> Record:
        layout, where = self.layout, self.where
        if layout.text:
            return Text(self._text(layout.text), where)
        if layout.segments:
            return _segments(self._list(layout.segments), where)
        if layout.messages:
            return self._chat(cell_messages(self.cells[layout.messages], layout.messages, where))
        assert layout.completion is not None
        first, *others = layout.prompt
        if not others and _holds_messages(parse_if_messages(self.cells[first], first, where)):
            given = [Turn(turn.message) for turn in self._turns(first, "user")]
            return self._chat(given + self._turns(layout.completion, "assistant"))
        prompt, completion = self.prompt(), self._text(layout.completion)
        if self._history() or self._tools():
            return self._chat(cell_messages(_exchange([prompt, completion]), first, where))
        # A `completion` goes on from its `prompt` exactly as typed; an answer starts a new line.
        as_typed = [plain_name(name) for name in layout.required] == ["prompt", "completion"]
        apart = as_typed or prompt[-1:].isspace() or completion[:1].isspace()
        return Pair(prompt, completion, "" if apart else "\n", self._system(), where, self._arguments())

    def prompt(self) -> str:
        return self.after_sources(_joined(*map(self._text, (*self.layout.prompt, *self.layout.inputs))))

    def after_sources(self, text: str, quoted: str = "") -> str:
        """`text` after those of the row's sources that neither it nor `quoted` holds already."""
        # A history may be prose, such as a patient's.
        columns = (
            *(each for each in self.layout.histories if not self._exchanges(each)),
            *self.layout.sources,
        )
        if not (columns and text.strip()):
            return text
        missing = [each for each in map(self._source, columns) if each.strip() not in text + quoted]
        return _joined(*missing, text)

    def _source(self, column: str) -> str:
        value = self.cells[column]
        items = value if isinstance(value, list) else [] if value == "[]" else [value]
        if any(isinstance(item, list | Mapping) for item in items):
            raise UserError(
                f"{self.where}: the answer may rest on `{column}`, which is not text. Write it as text; or, to leave "
                "it out, name the prompt's own column with --prompt-column or --messages-column."
            )
        return "\n".join(cell_text(item, column, self.where) for item in items)

    def _history(self) -> list[Turn]:
        return next(filter(None, map(self._exchanges, self.layout.histories)), [])

    def _exchanges(self, column: str) -> list[Turn]:
        """Earlier turns, as [prompt, answer] pairs or as messages."""
        if not isinstance(value := self.cells[column], list | str):
            return []
        if isinstance(value, str) and not value.lstrip(' "').startswith("["):
            return []
        items = self._list(column)
        if not _holds_messages(items):
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in items):
                raise UserError(
                    f"{self.where}: `{column}` must be a list of messages, or of [prompt, answer] pairs. Mend it."
                )
            items = [message for pair in items for message in _exchange(pair)]
        return cell_messages(items, column, self.where)

    def _chat(self, turns: list[Turn]) -> Chat | Unlearned:
        if self.layout.optional and turns:
            turns = self._with_system(self._with_context(turns))
        learned = tuple(index for index, turn in enumerate(turns) if turn.learned)
        if not learned and any(turn.marked for turn in turns):
            return Unlearned(self.where)
        messages = link_calls([turn.message for turn in turns])
        return Chat(messages, learned, self._tools(), self.where, self._arguments())

    def _with_context(self, turns: list[Turn]) -> list[Turn]:
        asked = next((n for n, turn in enumerate(turns) if turn.message["role"] == "user"), None)
        if asked is None:
            return turns
        said, question = [turn.message["content"] for turn in turns], turns[asked].message
        fed = "\n".join(turn.message["content"] for turn in turns if turn.message["role"] != "assistant")
        question = {**question, "content": self.after_sources(question["content"], fed)}
        history = self._history()
        earlier = [turn.message["content"] for turn in history]
        if said[asked:-1][: len(earlier)] == earlier:  # The chat holds it already.
            history = []
        return [*turns[:asked], *history, Turn(question), *turns[asked + 1 :]]

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        """A chat's own system message comes first, as it does in the tools that write both."""
        system, first = self._system(), turns[0].message
        own = first["content"].strip() if first["role"] == "system" else None
        if system.strip() and not own:
            return [Turn({"role": "system", "content": system}), *turns[own is not None :]]
        if system.strip() and own != system.strip():
            self.report(self.where, "the chat's own system message is used, and not the column's.")
        return turns

    def _system(self) -> str:
        return next((text for text in map(self._text, self.layout.systems) if text.strip()), "")

    def _tools(self) -> tuple[Any, ...]:
        return wrapped_tools(next(filter(None, map(self._list, self.layout.tools)), []), self.where)

    def _arguments(self) -> dict[str, Any]:
        layout, arguments = self.layout, {}
        if layout.thinking and (thinking := marks.truth(self.cells[layout.thinking])) is not None:
            arguments["enable_thinking"] = thinking
        if layout.arguments:
            given = cell_object(self.cells[layout.arguments], layout.arguments, self.where)
            check_template_arguments(given, self.where)
            arguments |= {name: value for name, value in given.items() if not is_missing(value)}
        return arguments

    def _turns(self, column: str, role: str) -> list[Turn]:
        value = parse_if_messages(self.cells[column], column, self.where)
        if isinstance(value, Mapping):
            value = [value]
        messages = value if isinstance(value, list) else [{"role": role, "content": value}]
        return cell_messages(messages, column, self.where)

    def _text(self, column: str) -> str:
        return cell_text(self.cells[column], column, self.where)

    def _list(self, column: str) -> list[Any]:
        return cell_list(self.cells[column], column, self.where)


def _joined(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _exchange(texts: Any) -> list[dict[str, Any]]:
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]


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
