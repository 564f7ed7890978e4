"""What a template prints around the assistant's turns, learned from trial chats.

Texts are compared in whole tags and words, so `<think>` and `</think>` have no common start.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from loftshard.base.errors import UserError
from loftshard.data.chat.anchors import ANCHOR
from loftshard.data.chat.dialect import (
    ANSWER,
    ANSWERED,
    ASKED,
    NAME,
    QUESTION,
    REASONED,
    REASONED_IN_TAGS,
    VALUE,
    Dialect,
    calling,
    replying,
    said,
)
from loftshard.data.record import Message

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")


@dataclass(frozen=True)
class Opening:
    """What a server feeds between the text of a message and the assistant's first token."""

    served: str
    starts: tuple[str, ...]  # the starts of `served`, longest first
    landmarks: tuple[str, ...]  # its parts to look for where a chat does not have it all, best first
    closes: bool  # whether it begins by closing that message

    def end_in(self, text: str, start: int, limit: int) -> int | None:
        """Where as much of it as `text` has ends. None if the message before is not even closed."""
        if self.served and text.startswith(self.served, start, limit):
            return start + len(self.served)
        for landmark in self.landmarks:
            if (found := text.find(landmark, start, limit)) >= 0:
                return found + len(landmark)
        shared = next((each for each in self.starts if text.startswith(each, start, limit)), "")
        return start + len(shared) if shared.strip() or not self.closes else None


@dataclass(frozen=True)
class Ending:
    """How an answer or a tool call ends."""

    stop: str = ""  # at which generation stops; empty if there is none
    markers: tuple[str, ...] = ()  # that, and what stands for it in an earlier turn
    unprinted: str = ""  # through `stop`, if the template leaves a chat's last turn open
    tail: str = ""  # what is the assistant's after its text, where there is no marker
    followers: tuple[str, ...] = ()  # the starts of what opens the next message, longest first

    def end_in(self, text: str, start: int, limit: int) -> int | None:
        found = [(text.find(marker, start, limit), marker) for marker in self.markers]
        return min((at + len(marker) for at, marker in found if at >= 0), default=None)

    def past_spacing(self, text: str, end: int) -> int:
        """Past the line end that a template may print after the turn, which the model never writes."""
        spacing = self.tail[len(self.tail.rstrip()) :]
        return end + len(spacing) if self.stop and text.startswith(spacing, end) else end


class Frame:
    def __init__(self, dialect: Dialect, tokens: Collection[str], stops: Collection[str]) -> None:
        """`tokens` are the tokenizer's added ones, and `stops` those at which the model stops already."""
        self._dialect, self._stops = dialect, stops
        unusual = sorted((each for each in tokens if not _TAG.fullmatch(each)), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, unusual), _TAG.pattern]))
        self._atom = re.compile(self._tag.pattern + r"|\w+|.", re.DOTALL)
        self._openings: dict[str, Opening] = {}

        answered = dialect.require([ASKED, ANSWERED])
        self._asked, unprompted = dialect.require([ASKED], prompt=True), dialect.trial(ASKED)
        if answered.count(ANSWER) != 1:
            raise UserError("The chat template does not print an answer. Use another --chat-template.")
        lead = _tail(answered.partition(ANSWER)[0])
        continued = dialect.trial(ASKED, ANSWERED, said("user", VALUE), ANSWERED).partition(ANSWER)[2]
        self._after_answer = answered.partition(ANSWER)[2], continued
        # Some templates end every chat in the generation prompt, whose last tag opens no user's turn.
        last_tags = set(self._tag.findall(_tail(unprompted))[1:][-1:]) & set(self._tag.findall(lead))
        always_prompts = any(tag in _tail(answered) and tag not in _head(continued) for tag in last_tags)
        # With no generation prompt, what stands before an answer is a header, which `train generate` has to add.
        is_header = (
            self._asked == unprompted and QUESTION in self._asked and lead.startswith(_tail(unprompted))
        )
        lead = lead[len(_tail(unprompted)) :]
        self.unserved_header = lead if is_header and lead.strip() and not always_prompts else ""
        closing, self.header = self._split(_tail(self._asked) + self.unserved_header, _tail(unprompted))
        self._closers = self._tag.findall(closing)[
            : None if self.header.strip() and not always_prompts else 1
        ]
        self._openers = set(self._tag.findall(closing + self.header)) - set(self._closers)

    def opening(self, role: str) -> Opening:
        """After a message of this role; "" for the start of the chat."""
        if role not in self._openings:
            self._openings[role] = self._find_opening(role)
        return self._openings[role]

    @cached_property
    def answer_ending(self) -> Ending:
        return self._ending(*self._after_answer, self._in_reasoning, None)

    @cached_property
    def call_ending(self) -> Ending:
        def after_call(text: str) -> str:
            return text.partition(VALUE if VALUE in text else NAME)[2]

        last = after_call(self._dialect.trial(ASKED, calling()))
        if self._turn_opener:  # A template may end every chat with a message of its own.
            last = last.partition(self._turn_opener)[0]
        earlier = after_call(self._dialect.trial(ASKED, calling(), replying(), ANSWERED))
        return self._ending(last, earlier, self._in_reasoning | self._in_calls, self.answer_ending.stop)

    @cached_property
    def _turn_opener(self) -> str:
        """The tag after an answer's stop token, if it opens the assistant's turns as well as the user's."""
        stop, continued = self.answer_ending.stop, _head(self._after_answer[1])
        tags = self._tag.findall(continued.partition(stop)[2]) if stop else []
        return tags[0] if tags and tags[0] in _tail(self._asked) else ""

    def shared(self, first: str, second: str) -> str:
        """Their common start."""
        atoms = zip(self._atom.finditer(first), self._atom.finditer(second), strict=False)
        return "".join(a[0] for a, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], atoms))

    def _split(self, text: str, other: str) -> tuple[str, str]:
        shared = self.shared(text, other)
        return shared, text[len(shared) :]

    def _starts(self, text: str) -> tuple[str, ...]:
        return tuple(itertools.accumulate(self._atom.findall(text)))[::-1]

    def _find_opening(self, role: str) -> Opening:
        trial = self._dialect.trial
        context: Sequence[Message] = ()
        if role == "user":
            context = [ASKED]
        elif role in ("tool", "ipython"):
            context = [ASKED, calling(), replying(role)]
        elif role in ("system", "developer"):
            context = [said(role, QUESTION)]
        closing, header = "", self.header
        if context and ANCHOR.search(asked := trial(*context, prompt=True)):
            closing, header = self._split(_tail(asked) + self.unserved_header, _tail(trial(*context)))
        elif not role and not header.strip():
            header = trial(ANSWERED).partition(ANSWER)[0].rstrip(" ")
        served = closing + header
        landmarks = [each for each in self._starts(header) if each.strip()]
        if not landmarks:
            ends = itertools.accumulate(self._atom.findall(served)[::-1], lambda end, atom: atom + end)
            tagged = self._tag.search(served)
            landmarks = [end for end in ends if end.strip() and (self._tag.search(end) or not tagged)][::-1]
        return Opening(served, self._starts(served), tuple(landmarks), bool(closing.strip()))

    @cached_property
    def _in_reasoning(self) -> set[str]:
        """The tags that the model writes before its answer. To stop at one of them would lose the answer."""
        return self._inside(REASONED) | self._inside(REASONED_IN_TAGS)

    @cached_property
    def _in_calls(self) -> set[str]:
        return (self._inside(calling(2)) | self._inside(calling(text=ANSWER))) - set(self._stops)

    def _inside(self, turn: Message) -> set[str]:
        text = self._dialect.trial(ASKED, turn).partition(QUESTION)[2]
        if not (first := ANCHOR.search(text)):
            return set()
        start = self.opening("user").end_in(text, 0, first.start())
        return set(self._tag.findall(text, start or first.start(), len(text) - len(_tail(text))))

    def _ending(self, last: str, earlier: str, inside: set[str], answer_stop: str | None) -> Ending:
        """`last` follows the turn's text at the end of a chat, and `earlier` where another message comes next."""
        earlier = _head(earlier) if ANCHOR.search(earlier) else last
        shared, follower = self._split(earlier, last)
        in_shared, in_last = self._tag.findall(shared), self._tag.findall(last[len(shared) :])
        stop = self._stop(in_shared, inside, answer_stop) or self._stop(in_last, inside, answer_stop)
        tags = self._tag.findall(follower)
        if answer_stop is None and not self._tag.search(last):
            stop = shared.strip().partition("\n")[0].strip()
        elif (
            answer_stop and stop not in self._stops
        ):  # A call's closing tag ends the turn only if nothing else does.
            if answer_stop in last:
                stop = answer_stop
            elif tags[:1] == [answer_stop] and last == shared:
                stop = ""
        markers, unprinted = [stop] if stop else [], ""
        if stop not in shared or not stop:
            # An earlier turn may close with a token of its own, or with the token that opens the next turn.
            of_answers = (answer_stop, self._turn_opener) if answer_stop else ()
            closes = tags and tags[0] in (*self._stops, *self._closers, *of_answers)
            if closes or ((stop or answer_stop is None) and tags[1:] and tags[0] not in self._asked):
                markers.append(tags[0])
                if not stop and last == shared and tags[0] not in inside:
                    stop, unprinted = tags[0], follower[: follower.index(tags[0]) + len(tags[0])]
        followers = tuple(each for each in self._starts(follower) if each.strip())
        return Ending(stop, tuple(markers), unprinted, shared, followers)

    def _stop(self, tags: list[str], inside: set[str], answer_stop: str | None) -> str:
        """The first tag at which the model stops already, and else the last that is the turn's own."""
        known = (tag for tag in tags if tag == answer_stop or (tag in self._stops and tag not in inside))
        own = [tag for tag in tags[::-1] if tag not in inside | self._openers and tags.count(tag) == 1]
        return next(known, "") or min(own, key=lambda tag: tag in self._in_calls, default="")


def _head(text: str) -> str:
    """What comes before the first anchor."""
    return ANCHOR.split(text)[0]


def _tail(text: str) -> str:
    """What follows the last anchor."""
    return ANCHOR.split(text)[-1]
