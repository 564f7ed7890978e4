"""What a model wrote, as its reasoning and its answer. The marks that part them are read off the chat template."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.chat.dialect import ANSWER, ANSWERED, ASKED, QUESTION, REASONED, THOUGHT, calling, said
from loftshard.data.chat.endings import TAG
from loftshard.data.record import REASONING, Chat, Message
from loftshard.data.tokenize.encode import Encoder
from loftshard.hf.detokenize import detokenize

_SPLIT = re.compile(r"""split\(\s*(['"])([^'"\\\s][^'"\\\n]+)\1""")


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
        self._tag = re.compile(f"{TAG.pattern}|{tokens.pattern}")
        self._atom = re.compile(rf"{self._tag.pattern}|\w+|\S")

        # Each mark is a list of tags and words. Models write <think> under templates that know nothing of it.
        openings, closings, worded = [["<think>"]], [["</think>"]], ""
        for closing in self._cuts():
            closings.append(self._atom.findall(closing))
            openings += [self._atom.findall(closing.replace("/", ""))] * ("/" in closing)
        served = self._atom.findall(self._trial())
        before, _, after = self._trial(ANSWERED).partition(ANSWER)
        leads = [_after_shared(self._atom.findall(before), served)]  # what may stand before the answer's text
        trailers = [self._atom.findall(self._stop.split(after)[0])]
        follows_prompt, self._has_no_opening = self._atom.findall(before) == served, False
        # Some templates print reasoning only before a tool call.
        for reasoned in (self._trial(REASONED), self._trial({**calling(), REASONING: THOUGHT})):
            before, found, after = reasoned.partition(THOUGHT)
            between, answered, after = after.partition(ANSWER)
            end = self._tag.search(between)
            if not (found and (end or (answered and between.strip()))):
                continue
            start = max((tag.start() for tag in self._tag.finditer(before)), default=0)
            own = _after_shared(self._atom.findall(before), served)
            self._has_no_opening = follows_prompt and not own
            openings.append([] if self._has_no_opening else own or self._atom.findall(before, start))
            if end:
                closings.append(self._atom.findall(between, 0, end.end()))
                leads += [self._atom.findall(between, end.end())] * bool(answered)
            else:
                worded = between
            trailers.append(self._atom.findall(self._stop.split(after)[0]))
            break
        self._opening, self._closing, self._lead = map(_spaced, (openings, closings, leads))
        self._closes_with_special = any(self._special.search("".join(mark)) for mark in closings)
        self._worded_closing = _in_its_lines(worded)
        self._trailer = re.compile(rf"(?:{_spaced(trailers).pattern})\s*\Z")
        self._ends_in_opening = re.compile(rf"(?:{self._opening.pattern})\s*\Z")
        marks = (*openings, *closings, *leads, *trailers, [worded], [self.stop_text])
        # The last so many characters of a text that is still being written may yet turn out to be a mark.
        self.longest_mark = max(len(" ".join(mark)) for mark in marks)

    def read(self, prompt: Sequence[int], written: Sequence[int]) -> Answer:
        """`written` ends with its stop token, if it has one."""
        stopped = bool(written) and written[-1] in self.stop_ids
        text = self.spell(written[:-1] if stopped else written)
        if self.stop_text and self.stop_text in text:
            text, stopped = text.partition(self.stop_text)[0], True
        return self.parted(text, stopped, self.opens_thought(prompt))

    def as_message(self, prompt: Sequence[int], written: Sequence[int]) -> Message:
        """As it was written, but for its stop and special tokens. Reasoning that those mark is given apart."""
        if self._closes_with_special:
            answer = self.read(prompt, written)
            return said(
                "assistant", answer.text, **({REASONING: answer.reasoning} if answer.reasoning else {})
            )
        text = self.spell(written[:-1] if written and written[-1] in self.stop_ids else written)
        text = text.partition(self.stop_text)[0] if self.stop_text else text
        return said("assistant", self._special.sub("", text))

    def spells_stop(self, written: Sequence[int]) -> bool:
        """Whether it has just spelled out an end of turn that is no token."""
        return bool(self.stop_text) and self.stop_text in self.spell(
            written[-len(self.stop_text.encode()) - 1 :]
        )

    def reference(self, text: str) -> str:
        """A reference's answer. Data that has been through a chat template spells out the template's marks."""
        return self.parted(self._stop.split(text)[0], True).text

    def spell(self, ids: Sequence[int]) -> str:
        return detokenize(self._tokenizer, list(ids))

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        return bool(self._ends_in_opening.search(self.spell(prompt[-self.longest_mark - 8 :])))

    def parted(self, text: str, finished: bool, in_thought: bool = False) -> Answer:
        """`text` has its special tokens, but not its stop. Reasoning that is never closed leaves no answer."""
        text, reasoning = self._trailer.sub("", text), ""
        closings = list(self._closing.finditer(text))
        # An answer may hold the same words, so they count only once, and only where reasoning has begun.
        if not closings and (in_thought or self._has_no_opening or self._opening.match(text.lstrip())):
            closings = list(self._worded_closing.finditer(text))[:1]
        if closings:
            reasoning, text = text[: closings[-1].start()], text[closings[-1].end() :].lstrip()
        elif in_thought:
            reasoning, text = text, ""
        if self._opening.match(text.lstrip()):
            reasoning, text = reasoning + text, ""
        if lead := self._lead.match(text.lstrip()):
            text = text.lstrip()[lead.end() :].lstrip()
        if opening := self._opening.match(reasoning.lstrip()):
            reasoning = reasoning.lstrip()[opening.end() :]
        return Answer(self._special.sub("", text), finished, self._special.sub("", reasoning).strip())

    def _cuts(self) -> Iterator[str]:
        """The marks at which the template cuts the reasoning off an earlier answer that has it in its own text."""
        for mark in dict.fromkeys(each for _, each in _SPLIT.findall(self._encoder.template_text)):
            shown = self._trial(said("assistant", THOUGHT + mark + ANSWER), ASKED, ANSWERED)
            if shown.count(ANSWER) == 2 and THOUGHT not in shown:
                yield mark

    def _trial(self, *later: Message) -> str:
        """What the template prints after a question: with later messages, or else as a prompt."""
        if self._encoder.has_template:
            with suppress(UserError):
                render = self._encoder.chat_text if later else self._encoder.chat_prompt
                return render(Chat((ASKED, *later), ())).partition(QUESTION)[2]
        return ""


def _after_shared(atoms: list[str], other: list[str]) -> list[str]:
    differs = (index for index, atom in enumerate(atoms) if [atom] != other[index : index + 1])
    return atoms[next(differs, len(atoms)) :]


def _in_its_lines(words: str) -> re.Pattern[str]:
    """Matches the words with any spacing, but only with a line end on each side where they have one."""
    before, after = words[: -len(words.lstrip())], words[len(words.rstrip()) :]
    edges = [r"[ \t]*\n[ \t]*" * ("\n" in edge) for edge in (before, after)]
    return re.compile(f"{edges[0]}(?:{_spaced([words.split()]).pattern}){edges[1]}")


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return _spaced([[text] for text in texts if text])


def _spaced(marks: Sequence[Sequence[str]]) -> re.Pattern[str]:
    """Matches the longest of the marks, with any spacing between its parts."""
    patterns = sorted((r"\s*".join(map(re.escape, mark)) for mark in marks if mark), key=len, reverse=True)
    return re.compile("|".join(patterns) or "(?!)")
