"""How a template ends an answer, a tool call and a thought, learned from trial chats.

Texts are compared in whole tags and words, so `<think>` and `</think>` have no common start.
"""

import difflib
import itertools
import re
from collections.abc import Collection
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
    THOUGHT,
    VALUE,
    Dialect,
    calling,
    replying,
    said,
)
from loftshard.data.record import Message

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")


@dataclass(frozen=True)
class Ending:
    stop: str  # the token or text at which generation stops
    trailer: str = ""  # what the template prints after a chat's last turn, and the model does not write
    unprinted: str = ""  # what the model writes, through `stop`, where the template leaves that turn open


class Endings:
    def __init__(
        self, dialect: Dialect, tokens: Collection[str], stops: Collection[str], eos: str | None
    ) -> None:
        """`tokens` are the tokenizer's added ones, and `stops` those at which the model stops already."""
        self._dialect, self._stops, self._eos = dialect, stops, eos
        unusual = sorted((each for each in tokens if not TAG.fullmatch(each)), key=len, reverse=True)
        self.tag = re.compile("|".join([*map(re.escape, unusual), TAG.pattern]))
        self._atom = re.compile(self.tag.pattern + r"|\w+|.", re.DOTALL)

        answered = dialect.require([ASKED, ANSWERED])
        if answered.count(ANSWER) != 1:
            raise UserError("the chat template does not print an answer. Use another --chat-template.")
        last, continued = _tail(answered), dialect.trial(ASKED, ANSWERED, said("user", VALUE), ANSWERED)
        earlier = continued.partition(ANSWER)[2]
        # What follows a question closes it, and then opens the answer. Some templates end every chat with both.
        served = _tail(dialect.require([ASKED], prompt=True))
        closing = self._shared(served, _tail(dialect.trial(ASKED)))
        closers = self.tag.findall(closing)
        if closing == served or any(tag in last and tag not in _head(earlier) for tag in closers[1:]):
            del closers[1:]
        self._closers, self._openers = set(closers), set(self.tag.findall(served)) - set(closers)
        self.answer = self._ending(last, earlier, self._in_reasoning)
        next_turn = self.tag.findall(_head(earlier).partition(self.answer.stop)[2])[:1]
        self._openers.update(tag for tag in next_turn if tag in served)

    @cached_property
    def call(self) -> Ending:
        def after_call(*later: Message) -> str:
            text = self._dialect.trial(ASKED, calling(), *later)
            return text.partition(VALUE if VALUE in text else NAME)[2]

        if not self._dialect.prints_calls:
            return self.answer
        inside = self._in_reasoning | self._in_calls
        return self._ending(after_call(), after_call(replying(), ANSWERED), inside, self.answer.stop)

    @cached_property
    def thought(self) -> tuple[str, str]:
        """The mark that opens the reasoning, and the text between the reasoning and the answer."""
        before, found, after = self._dialect.trial(ASKED, REASONED).partition(THOUGHT)
        tags, closing = self.tag.findall(before), _head(after)
        if found and tags and before.rstrip().endswith(tags[-1]) and self.tag.search(closing):
            return tags[-1], closing
        in_words = before[len(self._shared(before, self._dialect.trial(ASKED, ANSWERED))) :].strip()
        if found and in_words and closing.strip() and ANSWER in after:
            return in_words, closing
        return "<think>", "\n</think>\n\n"

    def ends_thought(self, prompt: str) -> bool:
        """Whether a prompt has closed the thought already. Some templates end a role's header with the same tag."""
        closing = self.thought[1].strip()
        return prompt.rstrip().endswith(closing) and closing not in self._dialect.trial(ASKED)

    def closed(self, written: str, is_call: bool) -> str:
        """What a template prints for a chat's last turn, made to end with the token at which generation stops."""
        endings = (self.call, self.answer) if is_call else (self.answer,)
        for ending in endings:
            if not ending.unprinted and written.endswith(ending.stop + ending.trailer):
                return written.removesuffix(ending.trailer)
        ending = endings[0]
        if not ending.unprinted and ending.stop in written:
            return written.rpartition(ending.stop)[0] + ending.stop
        return written.removesuffix(ending.trailer) + (ending.unprinted or ending.stop)

    def align(self, served: str, finished: str) -> tuple[str, int]:
        """Compare the end of a prompt with what stands before an answer's text in a finished chat.

        Returns the text that only the prompt ends with, and how much of `finished` the prompt accounts for.
        """
        if finished.startswith(served):
            return "", len(served)
        ours, theirs = self._atom.findall(served), self._atom.findall(finished)
        blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        ends = [(a + size, b + size) for a, b, size in blocks if "".join(ours[a : a + size]).strip()]
        in_ours, in_theirs = ends[-1] if ends else (0, 0)
        return "".join(ours[in_ours:]), len("".join(theirs[:in_theirs]))

    def _ending(self, last: str, earlier: str, inside: set[str], answer_stop: str = "") -> Ending:
        """`last` follows the turn's text at the end of a chat, and `earlier` where another message comes next.

        `inside` are the tags that also stand inside a turn. To stop at one of them would lose the rest of it.
        """
        earlier = _head(earlier) if ANCHOR.search(earlier) else last
        own = last[: next((tag.start() for tag in self.tag.finditer(last) if tag[0] in self._openers), None)]
        shared = self._shared(earlier, own)
        stop = self._stop(shared, inside, answer_stop) or self._stop(own[len(shared) :], inside, answer_stop)
        following = self.tag.findall(earlier, len(shared))
        if not answer_stop and not self.tag.search(own):
            stop = shared.strip().partition("\n")[0].strip()  # It is spelled out, if there is any.
            if re.fullmatch(r'[^\w"]+', stop) and f"{stop}\n" in shared:
                stop += "\n"  # Alone, ### would also end an answer at a heading or at GSM8K's mark.
        elif answer_stop and stop not in self._stops and (answer_stop in own or answer_stop in following[:1]):
            stop = answer_stop  # A call's closing tag ends the turn only if nothing else does.
        if stop and stop in own:
            return Ending(stop, last.partition(stop)[2])
        # The turn is left open. The next message may close it, with a token that opens no turn.
        if following and following[0] not in inside and own == shared:
            is_closer = following[0] in {*self._stops, *(self._closers - self._openers), answer_stop}
            if is_closer or (following[1:] and following[0] not in self._openers and not answer_stop):
                unprinted = earlier[len(shared) :].partition(following[0])[0] + following[0]
                return Ending(following[0], last[len(shared) :], unprinted)
        if not (stop := answer_stop or self._eos or ""):
            raise UserError(
                "the chat template has no token that ends a turn, and the tokenizer has no end-of-text token, so "
                "the model could not learn to stop. Set `eos_token` in tokenizer_config.json."
            )
        return Ending(stop, last[len(shared.rstrip()) :], stop)

    def _stop(self, text: str, inside: set[str], answer_stop: str) -> str:
        """The first tag at which the model stops already, and else the last that is the turn's own."""
        tags = self.tag.findall(text)
        known = (tag for tag in tags if tag == answer_stop or (tag in self._stops and tag not in inside))
        own = [tag for tag in tags[::-1] if tag not in inside and tags.count(tag) == 1]
        return next(known, "") or min(own, key=lambda tag: tag in self._in_calls, default="")

    @cached_property
    def _in_reasoning(self) -> set[str]:
        return self._inside(REASONED) | self._inside(REASONED_IN_TAGS)

    @cached_property
    def _in_calls(self) -> set[str]:
        return (self._inside(calling(2)) | self._inside(calling(text=ANSWER))) - set(self._stops)

    def _inside(self, turn: Message) -> set[str]:
        between = ANCHOR.split(self._dialect.trial(ASKED, turn).partition(QUESTION)[2])[2:-1:2]
        return set(self.tag.findall(" ".join(between)))

    def _shared(self, first: str, second: str) -> str:
        """Their common start."""
        atoms = zip(self._atom.finditer(first), self._atom.finditer(second), strict=False)
        return "".join(a[0] for a, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], atoms))


def _head(text: str) -> str:
    """What comes before the first anchor."""
    return ANCHOR.split(text)[0]


def _tail(text: str) -> str:
    """What follows the last anchor."""
    return ANCHOR.split(text)[-1]
