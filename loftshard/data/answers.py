"""What a model wrote, as its reasoning and its answer. The marks that part them are read off the chat template."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.chat.dialect import ANSWER, ANSWERED, ASKED, QUESTION, REASONED, THOUGHT, calling
from loftshard.data.record import REASONING, Chat, Message
from loftshard.data.tokenize.encode import Encoder

_TAG = r"<[^<>\s]+>|\[/?[A-Za-z_]+\]"


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool  # or else it was cut short
    reasoning: str = ""

    def as_json(self) -> dict[str, str]:
        reasoning = {"reasoning": self.reasoning} if self.reasoning else {}
        return {**reasoning, "answer": self.text, "finish_reason": "stop" if self.finished else "length"}


class AnswerReader:
    """For one tokenizer and template. `stop_ids` are those at which the model stops, beside the template's."""

    def __init__(self, tokenizer: Any, encoder: Encoder, stop_ids: Collection[int] = ()) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self.stop_ids, self.stop_text = sorted({*encoder.stop_ids, *stop_ids}), encoder.stop_text
        added = tokenizer.added_tokens_decoder
        self._special = _any_of([each.content for each in added.values() if each.special])
        stops = [added[index].content for index in self.stop_ids if index in added]
        self._stop = _any_of([*stops, self.stop_text])
        tokens = _any_of([each.content for each in added.values() if each.content.strip()])
        self._tag = re.compile(f"{_TAG}|{tokens.pattern}")
        self._atom = re.compile(rf"{self._tag.pattern}|\w+|\S")

        # Each mark is a list of tags and words. Models write <think> under templates that know nothing of it.
        openings, closings = [["<think>"]], [["</think>"]]
        served = self._atom.findall(self._trial())
        before, _, after = self._trial(ANSWERED).partition(ANSWER)
        leads = [_after_shared(self._atom.findall(before), served)]  # what may stand before the answer's text
        trailer = self._atom.findall(self._stop.split(after)[0])
        # Some templates print reasoning only before a tool call.
        for reasoned in (self._trial(REASONED), self._trial({**calling(), REASONING: THOUGHT})):
            before, found, after = reasoned.partition(THOUGHT)
            starts, end = list(self._tag.finditer(before)), self._tag.search(after.partition(ANSWER)[0])
            if found and starts and end:
                own = _after_shared(self._atom.findall(before), served)
                openings.append(own or self._atom.findall(before, starts[-1].start()))
                closings.append(self._atom.findall(after, 0, end.end()))
                leads += [self._atom.findall(after.partition(ANSWER)[0], end.end())] * (ANSWER in after)
                break
        self._opening, self._closing, self._lead = map(_spaced, (openings, closings, leads))
        self._trailer = re.compile(rf"(?:{_spaced([trailer]).pattern})\s*\Z")
        self._ends_in_opening = re.compile(rf"(?:{self._opening.pattern})\s*\Z")
        marks = (*openings, *closings, *leads, trailer, [self.stop_text])
        # The last so many characters of a text that is still being written may yet turn out to be a mark.
        self.longest_mark = max(len(" ".join(mark)) for mark in marks)

    def read(self, prompt: Sequence[int], written: Sequence[int]) -> Answer:
        """`written` ends with its stop token, if it has one."""
        stopped = bool(written) and written[-1] in self.stop_ids
        text = self.spell(written[:-1] if stopped else written)
        if self.stop_text and self.stop_text in text:
            text, stopped = text.partition(self.stop_text)[0], True
        return self.parted(text, stopped, self.opens_thought(prompt))

    def as_written(self, written: Sequence[int]) -> str:
        """With its reasoning and its marks, but without its stop and special tokens."""
        text = self.spell(written[:-1] if written and written[-1] in self.stop_ids else written)
        return self._special.sub("", text.partition(self.stop_text)[0] if self.stop_text else text)

    def spells_stop(self, written: Sequence[int]) -> bool:
        """Whether it has just spelled out an end of turn that is no token."""
        return bool(self.stop_text) and self.stop_text in self.spell(
            written[-len(self.stop_text.encode()) - 1 :]
        )

    def reference(self, text: str) -> str:
        """A reference's answer. Data that has been through a chat template spells out the template's marks."""
        return self.parted(self._stop.split(text)[0], True).text

    def spell(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        return bool(self._ends_in_opening.search(self.spell(prompt[-self.longest_mark - 8 :])))

    def parted(self, text: str, finished: bool, in_thought: bool = False) -> Answer:
        """`text` has its special tokens, but not its stop. Reasoning that is never closed leaves no answer."""
        text, reasoning = self._trailer.sub("", text), ""
        if closings := list(self._closing.finditer(text)):
            reasoning, text = text[: closings[-1].start()], text[closings[-1].end() :].lstrip()
        elif in_thought:
            reasoning, text = text, ""
        if self._opening.match(text.lstrip()):
            reasoning, text = reasoning + text, ""
        if lead := self._lead.match(text.lstrip()):
            text = text.lstrip()[lead.end() :].lstrip()
        reasoning = self._special.sub("", self._opening.sub("", reasoning)).strip()
        return Answer(self._special.sub("", text), finished, reasoning)

    def _trial(self, *answer: Message) -> str:
        """What the template prints after a question: with an answer, or else as a prompt."""
        if self._encoder.has_template:
            with suppress(UserError):
                render = self._encoder.chat_text if answer else self._encoder.chat_prompt
                return render(Chat((ASKED, *answer), ())).partition(QUESTION)[2]
        return ""


def _after_shared(atoms: list[str], other: list[str]) -> list[str]:
    differs = (index for index, atom in enumerate(atoms) if [atom] != other[index : index + 1])
    return atoms[next(differs, len(atoms)) :]


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return _spaced([[text] for text in texts if text])


def _spaced(marks: Sequence[Sequence[str]]) -> re.Pattern[str]:
    """Matches the longest of the marks, with any spacing between its parts."""
    patterns = sorted((r"\s*".join(map(re.escape, mark)) for mark in marks if mark), key=len, reverse=True)
    return re.compile("|".join(patterns) or "(?!)")
