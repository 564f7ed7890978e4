"""Read rows as preference pairs: a prompt, with a chosen and a rejected answer.

The prompt has columns of its own (explicit), or is what two whole chats or texts start with (implicit).
"""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import IMAGES, Chat, Pair, Preference, Record, Text, Unlearned
from loftshard.data.schema.cells import cell_list, cell_object, cell_text, is_missing
from loftshard.data.schema.columns import Columns
from loftshard.data.schema.layouts import (
    CHATS,
    IMPLICIT,
    PAIRS,
    PREFERENCE_COLUMNS,
    PREFERENCES,
    Layout,
    LayoutError,
    listed,
    plain_name,
    prompted,
)
from loftshard.data.schema.messages import cell_messages, parse_if_messages
from loftshard.data.schema.records import RowReader
from loftshard.data.settings import RecordSettings

_FLAGS = "--prompt-column, --chosen-column and --rejected-column"
# In order of precedence, since many datasets have the prompt in several forms. The last is an implicit prompt.
_PROMPTS = (
    *CHATS,
    *map(prompted, ("prompt", "instruction", "question", "query", "input")),
    IMPLICIT,
)
# Without a chat template, these answers go on from their prompt exactly as typed, and others start a new line.
_AS_TYPED = (["prompt", "chosen"], ["prompt", "completion"])
_OPENAI_ANSWER = "preferred_output"
# What opens the assistant's turn in a transcript, and what ends the question in other texts.
_ANSWER_OPENS = re.compile(
    r"(?im)(?:^\W{0,4}(?:a|ai|bot|gpt|model)|\b(?:assistant|answer|response|output))\W{0,2}:"
    r"|\[/INST]|<\W?assistant\W?>|>(?:assistant|model)\b"
)
_QUESTION_OPENS = re.compile(
    r"(?im)^\W{0,4}(?:q|human|user|question|instruction)\W{0,2}:|\[INST]|<\W?user\W?>|>user\b"
)
_QUESTION_ENDS = re.compile(r"[?\uff1f\n]")


class PairColumns(Columns):
    """In these layouts, `completion` is the chosen answer. Where it is None, that ends the chat in `messages`."""

    _first_fit_serves = True

    def __init__(
        self, settings: RecordSettings, report: Callable[[str], None], to_learn: bool = True
    ) -> None:
        super().__init__(settings, report, to_learn)
        if settings.text_column or settings.completion_column:
            raise UserError(
                f"A preference pair has two answers, so leave out --text-column and --completion-column. Use {_FLAGS}."
            )
        self._layouts = _layouts(settings)

    def unknown(self, names: Sequence[str], where: str) -> UserError:
        found = f"the columns are {listed(names)}" if names else "the record is empty"
        if self._mapped:
            wanted = listed(self._layouts[0].required)
            return LayoutError(
                f"{where}: expected {wanted}, but {found}. Check the names in the column flags."
            )
        if lone := [name for name in names if plain_name(name) in PREFERENCE_COLUMNS]:
            return _unpaired(where, f"it has {listed(lone)} and no answer to compare that with")
        return LayoutError(
            f"{where}: {found}, but DPO needs pairs of answers, in `chosen` and `rejected`. Name your own columns "
            f"with {_FLAGS}; or, for data with one answer to each prompt, use --objective sft."
        )

    def _record(self, layout: Layout, where: str, cells: Mapping[str, Any]) -> Record:
        for column in filter(None, (layout.completion or layout.messages, layout.rejected)):
            if is_missing(cells[column]):
                raise _unpaired(where, f"its `{column}` is null")
        if layout.completion and plain_name(layout.completion) == _OPENAI_ANSWER:
            layout, cells = _from_openai(layout, cells, where)
        chosen, rejected = (
            self._side(layout, answer, where, cells) for answer in (layout.completion, layout.rejected)
        )
        if isinstance(chosen, Unlearned) or isinstance(rejected, Unlearned):
            return Unlearned(where)
        if isinstance(chosen, Chat) and isinstance(rejected, Chat):
            return _after_shared_turns(chosen, rejected, where)
        if isinstance(chosen, Pair) and isinstance(rejected, Pair):
            if [plain_name(name) for name in layout.required[:2]] in _AS_TYPED:
                chosen, rejected = replace(chosen, separator=""), replace(rejected, separator="")
            return Preference(chosen, rejected, where)
        if isinstance(chosen, Text) and isinstance(rejected, Text):
            if not _share_a_prompt(chosen.text.strip(), rejected.text.strip()):
                raise _no_shared_prompt(where)
            return Preference(chosen, rejected, where)
        if any(isinstance(each, Pair | Text) and not _answer(each).strip() for each in (chosen, rejected)):
            return Text("", where)
        raise UserError(f"{where}: one answer is text, and the other is messages. Write both in one form.")

    def _side(self, layout: Layout, column: str | None, where: str, cells: Mapping[str, Any]) -> Record:
        """The prompt with the answer in `column`, as the record that supervised fine-tuning would make of them."""
        has_own_answer, layout = not layout.completion, replace(layout, completion=column, rejected=None)
        if column is None:
            return super()._record(layout, where, cells)
        given, answer = _given_messages(layout, cells, where, has_own_answer), cells[column]
        if given is not None and isinstance(answer, str) and answer.lstrip().startswith("{"):
            # A table holds a lone message as JSON text.
            answer = _as_messages(f"[{answer}]", column, where) or answer
        messages, row = (
            _as_messages(answer, column, where),
            RowReader(layout, where, cells, self._report_once),
        )
        if messages is None and given is None:
            if layout.prompt:
                return super()._record(layout, where, cells)
            return Text(row.after_sources(cell_text(answer, column, where)), where)
        if messages is None:
            messages = [{"role": "assistant", "content": answer}]
        if messages and _roles(messages[:1], column, where)[0] in ("assistant", "tool", "ipython"):
            if given is None:
                given = [{"role": "user", "content": row.prompt()}] if layout.prompt else []
            messages = [*given, *messages]
        as_chat = replace(layout, messages=column, prompt=(), completion=None)
        return super()._record(as_chat, where, {**cells, column: messages})


def _layouts(settings: RecordSettings) -> tuple[Layout, ...]:
    prompts, with_answer = _PROMPTS, (*CHATS, *PAIRS, prompted("query", "response"))
    if settings.messages_column:
        prompts = with_answer = (Layout(messages=settings.messages_column),)
    elif settings.prompt_column:
        prompts = (Layout(prompt=settings.prompt_column),)
        with_answer = tuple(Layout(prompt=settings.prompt_column, completion=p.completion) for p in PAIRS)
    layouts: list[Layout] = []
    for chosen, rejected in PREFERENCES:
        chosen, rejected = settings.chosen_column or chosen, settings.rejected_column or rejected
        if chosen and rejected:
            layouts += (replace(each, completion=chosen, rejected=rejected) for each in prompts)
        elif rejected:
            layouts += (replace(each, rejected=rejected) for each in with_answer)
    return tuple(dict.fromkeys(layouts))


def _from_openai(layout: Layout, cells: Mapping[str, Any], where: str) -> tuple[Layout, Mapping[str, Any]]:
    """Its `input` is a request, with `messages` and `tools`."""
    if [plain_name(name) for name in layout.prompt] != ["input"]:
        return layout, cells
    (column,) = layout.prompt
    request = cell_object(cells[column], column, where)
    unpacked = {column: request.get("messages"), "tools": request.get("tools")}
    return replace(layout, prompt=(), messages=column, tools=("tools",)), {**cells, **unpacked}


def _as_messages(value: Any, column: str, where: str) -> list[Any] | None:
    """None for a cell that is text."""
    value = parse_if_messages(value, column, where)
    return [value] if isinstance(value, Mapping) else value if isinstance(value, list) else None


def _roles(messages: list[Any], column: str, where: str) -> list[str]:
    return [turn.message["role"] for turn in cell_messages(messages, column, where)]


def _given_messages(
    layout: Layout, cells: Mapping[str, Any], where: str, has_own_answer: bool
) -> list[Any] | None:
    """The prompt, if the row has it as messages."""
    if not layout.messages:
        first, *others = layout.prompt or ("",)
        return _as_messages(cells[first], first, where) if first and not others else None
    messages = cell_list(cells[layout.messages], layout.messages, where)
    if (
        has_own_answer
    ):  # The rejected answer replaces all that follows the last question, calls and replies too.
        asked = [n for n, each in enumerate(messages) if "user" in _roles([each], layout.messages, where)]
        if asked and _roles([messages[asked[-1]]], layout.messages, where)[-1] == "user":
            return messages[: asked[-1] + 1]
    is_answered = _roles(messages[-1:], layout.messages, where) == ["assistant"]
    return messages[:-1] if is_answered else messages


def _share_a_prompt(chosen: str, rejected: str) -> bool:
    """Whether two whole texts part inside an answer, as far as their words show."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - no paths
    if not (chosen and rejected) or chosen == rejected:
        return True  # dropped and counted later
    if _ANSWER_OPENS.search(chosen) and _ANSWER_OPENS.search(rejected):
        answer, question = (
            max((each.end() for each in opens.finditer(shared)), default=0)
            for opens in (_ANSWER_OPENS, _QUESTION_OPENS)
        )
        if answer or question:
            return answer > question
    if _QUESTION_ENDS.search(chosen[:-1]) and _QUESTION_ENDS.search(rejected[:-1]):
        return bool(_QUESTION_ENDS.search(shared))
    return bool(re.search(r"\W|[^\x00-\u2e7f]", shared))  # a whole word, at least


def _after_shared_turns(chosen: Chat, rejected: Chat, where: str) -> Preference:
    """The turns that two chats share are their prompt, so only the assistant's later ones are labels."""
    both = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    start = sum(1 for _ in itertools.takewhile(lambda pair: _said(pair[0]) == _said(pair[1]), both))
    for chat in (chosen, rejected) if chosen.messages and rejected.messages else ():
        if not any(message["role"] == "assistant" for message in chat.messages[start:]):
            raise _unpaired(where, "one of its chats does not end with the assistant's answer")
        if not start or chat.messages[start]["role"] != "assistant":
            raise _no_shared_prompt(where)
    chosen, rejected = (
        replace(chat, learned=tuple(index for index in chat.learned if index >= start))
        for chat in (chosen, rejected)
    )
    return Preference(chosen, rejected, where)


def _said(message: Mapping[str, Any]) -> tuple[Any, ...]:
    """Without ids and other metadata, which may differ between two copies of a prompt."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"], message.get(IMAGES), calls


def _answer(record: Pair | Text) -> str:
    return record.completion if isinstance(record, Pair) else record.text


def _unpaired(where: str, cause: str) -> UserError:
    return UserError(f"{where}: this is not a pair: {cause}. Give it both answers, or remove the record.")


def _no_shared_prompt(where: str) -> UserError:
    return UserError(
        f"{where}: the chosen and the rejected answer do not follow the same prompt. Start both with it, or name "
        "its column with --prompt-column."
    )
