"""A chat as the texts to train on. Each answer is learned after the prompt that a server would feed for it.

That prompt is the chat before the answer, rendered with the generation prompt. The model then writes what the
template prints for the answer as a chat's last turn, through the stop token. Where one answer's prompt starts with
all the text of the answer before it, the two share a text. So most chats are one text, and a chat whose rendering
changes as it grows has one for each answer.

Two renderings for each answer take quadratic time. So once an answer has been found to stand in its whole chat
just as it is served, others of its kind are read off their whole chat, by its anchors.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.chat.anchors import ASIDE, CALL, CONTENT, THOUGHT_ENDS, Anchored, hole_spans
from loftshard.data.chat.dialect import ANSWERED, ASKED, Dialect, split_thought, without_reasoning
from loftshard.data.chat.endings import Endings
from loftshard.data.chat.render import Renderer, TemplateRefusalError
from loftshard.data.record import REASONING, UNLEARNED, Chat, Span
from loftshard.data.rows import MAX_CHARACTERS

MAX_SPLIT_CHARACTERS = 8 * MAX_CHARACTERS  # in all the texts of one chat
THINKING_ARGUMENTS = ("enable_thinking", "thinking")
_MOST_KINDS = 1 << 14
_NEAR = 8  # Answers further than this many messages from either end of their chat are of one kind.
# A text that the template looks for in a message, such as /no_think.
_SWITCH = re.compile(r"""['"]([^'"\n]+)['"]\s+(?:not\s+)?in\b|(?:with\(\(?|[=!]=)\s*['"]([^'"\n]+)['"]""")


class UnservableError(UserError):
    """The template prints the chat, but one of its answers cannot be learned as it would be served."""


@dataclass
class Labelled:
    text: str
    spans: list[Span]  # each answer: from the end of its prompt through its stop token
    holes: list[Span] = field(default_factory=list)  # the parts of those that are marked as not to be learned


class _Trace:
    """One chat's renderings, of its first `count` messages, with and without anchors."""

    def __init__(self, dialect: Dialect, chat: Chat) -> None:
        self._dialect, self.tools = dialect, chat.tools
        self.messages = dialect.readable(chat.messages)
        self.anchored = Anchored(self.messages, dialect.prints_reasoning)
        self.whole, self._marked = dialect.render([self.messages, self.anchored.messages], chat.tools)
        stripped, self.numbers, self.positions = self.anchored.locate(self._marked)
        self.unprinted = set(range(len(self.anchored.anchors))).difference(self.numbers)
        self.is_exact = stripped == self.whole  # or else the template reacts to the anchors
        self.omitted: set[int] = set()  # the learned answers that lose a part

    def text(self, count: int, prompt: bool = False) -> str:
        if count == len(self.messages) and not prompt:
            return self.whole
        return self._dialect.render([self.messages[:count]], self.tools, prompt)[0]

    def marked(self, count: int, prompt: bool = False) -> str:
        if count == len(self.messages) and not prompt:
            return self._marked
        return self._dialect.render([self.anchored.messages[:count]], self.tools, prompt)[0]

    def lost(self, first: int, count: int, parts: Collection[str], prompt: bool = False) -> list[int]:
        """The anchors in those parts of `messages[first:count]` that a rendering of `count` messages lacks."""
        anchors = self.anchored.anchors
        doubtful = {
            n for n in self.unprinted if first <= anchors[n].message < count and anchors[n].part in parts
        }
        if doubtful:
            doubtful.difference_update(self.anchored.locate(self.marked(count, prompt))[1])
        return sorted(doubtful)


class ChatTemplate:
    """One template with one set of arguments, for chats that have tools or for those that have none."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        arguments: Mapping[str, Any],
        has_tools: bool,
        stops: Collection[str],
        strict: bool = True,
        has_images: bool = False,
    ) -> None:
        """Unless it is `strict`, it takes a chat of which the template leaves out a part."""
        self._strict = strict
        self._dialect = dialect = Dialect(Renderer(tokenizer, source, arguments), has_tools, has_images)
        printed = source + dialect.trial(ASKED, ANSWERED)
        added = (each for each in tokenizer.get_added_vocab() if each.strip())
        self.tokens = {*stops, *(each for each in added if each in printed)}  # the template's own
        self.endings = Endings(dialect, self.tokens, stops, tokenizer.eos_token)
        self._thinking_is_off = any(arguments.get(name) is False for name in THINKING_ARGUMENTS)
        self._switches = [
            each for each in set(map("".join, _SWITCH.findall(source))) if not each.isidentifier()
        ]
        # For each kind of answer, how much of the text before one is its prompt.
        self._kinds: dict[tuple[Any, ...], int] = {}

    def prompt(self, chat: Chat) -> str:
        """A chat so far, up to where the assistant starts to write."""
        return self._dialect.render([self._dialect.readable(chat.messages)], chat.tools, prompt=True)[0]

    def text(self, chat: Chat) -> str:
        return self._dialect.render([self._dialect.readable(chat.messages)], chat.tools)[0]

    def label(self, chat: Chat, report: Callable[[str], None]) -> tuple[list[Labelled], int]:
        """The chat's texts, and how many of its answers lose a part in them."""
        if self._thinking_is_off:
            if (plain := without_reasoning(chat)) != chat:
                report("thinking is turned off, so the reasoning of this answer and of others is left out.")
            chat = plain
        trace = _Trace(self._dialect, chat)
        if self._strict:
            self._check_tools(trace)
        texts: list[Labelled] = []
        characters = 0
        for answer in self._answers(trace, chat.learned, report):
            if texts and _continues(texts[-1], answer):
                texts[-1].text = answer.text
                texts[-1].spans += answer.spans
                texts[-1].holes += answer.holes
                continue
            if texts:
                texts[-1].text = texts[-1].text[: texts[-1].spans[-1][1]]
                characters += len(texts[-1].text)
            if characters > MAX_SPLIT_CHARACTERS:
                raise UserError(
                    "the chat template rewrites a chat as it grows, so each answer needs a sequence of its own, "
                    f"and those are over the limit of {MAX_SPLIT_CHARACTERS:,} characters. Split the chat."
                )
            texts.append(answer)
        if texts and trace.whole.startswith(texts[-1].text):
            texts[-1].text = trace.whole
        return texts, len(trace.omitted)

    def _answers(
        self, trace: _Trace, learned: tuple[int, ...], report: Callable[[str], None]
    ) -> Iterator[Labelled]:
        whole, is_traced = trace.whole, trace.is_exact and not (trace.unprinted or trace.anchored.holes)
        firsts = {number: place for place, number in reversed(list(enumerate(trace.numbers)))}
        last_question = max(
            (n for n, each in enumerate(trace.messages) if each["role"] == "user"), default=-1
        )
        for index in learned:
            kind, before, end = self._place(trace, index, firsts, last_question) if is_traced else ((), 0, 0)
            if kind in self._kinds and not self._has_unprinted_reasoning(trace.messages[index]):
                yield Labelled(whole, [(before + self._kinds[kind], end)])
            elif answer := self._as_served(trace, index, report):
                if (
                    kind
                    and len(answer.text) == end
                    and whole.startswith(answer.text)
                    and len(self._kinds) < _MOST_KINDS
                ):
                    self._kinds[kind] = answer.spans[0][0] - before
                yield answer

    def _place(
        self, trace: _Trace, index: int, firsts: Mapping[int, int], last_question: int
    ) -> tuple[tuple[Any, ...], int, int]:
        """An answer's kind, which is all that a template may go by, and two positions in the whole chat.

        They are the end of the text before the answer, and the end of its stop token. No kind if it cannot be told.
        """
        messages, own = trace.messages, sorted(firsts[number] for number in trace.anchored.numbers[index])
        message = messages[index]
        if not (index and own and own[0] and own[-1] - own[0] == len(own) - 1):
            return (), 0, 0
        before, first, last = (trace.positions[place] for place in (own[0] - 1, own[0], own[-1]))
        stop = (self.endings.call if "tool_calls" in message else self.endings.answer).stop
        if (found := trace.whole.find(stop, last)) < 0:
            return (), 0, 0
        fed = [messages[each]["content"] for each in (0, index - 1)]
        place = (min(index, _NEAR), min(len(messages) - index, _NEAR), index > last_question)
        roles = [each["role"] for each in (messages[0], *messages[index - 1 : index + 2])]
        calls = len(message.get("tool_calls", ())[:2])
        form = (bool(message["content"]), message["content"][-1:].isspace(), REASONING in message, calls)
        switches = [each in text for each in self._switches for text in fed]
        kind = (trace.whole[before:first], *place, *roles, *form, *switches)
        return kind, before, found + len(stop)

    def _as_served(self, trace: _Trace, index: int, report: Callable[[str], None]) -> Labelled | None:
        message = trace.messages[index]
        try:
            prompt = trace.text(index, prompt=True)
        except TemplateRefusalError:
            if any(each["role"] == "user" for each in trace.messages[:index]):
                raise
            prompt = None
        if prompt is None or not (index or trace.whole.startswith(prompt)):
            report(
                "the chat template has no prompt for a greeting before the first question, so none is learned."
            )
            trace.omitted.add(index)
            return None
        if CONTENT in (lost_parts := self._lost_parts(trace, index)) or CALL in lost_parts:
            trace.omitted.add(index)
            return None
        thought = split_thought(message)[0].strip()
        finished, unmatched = trace.text(index + 1), ""
        holes: list[Span] = []
        if finished.startswith(prompt) and index not in trace.anchored.holes:
            written = finished[len(prompt) :]
        else:
            written, unmatched, holes = self._aligned(trace, index, finished)
        opener, closing = self.endings.thought
        if (
            opener in unmatched
            and prompt.rstrip().endswith(opener)
            and (not thought or REASONING in lost_parts)
        ):
            # The prompt opens a thought, which the model must close. The template leaves that to the server.
            rest = written if closing.strip() in written else closing + written.lstrip()
            shift = len(thought) + len(rest) - len(written)
            holes = [(start + shift, end + shift) for start, end in holes]
            holes += [(0, len(thought))] if _marks_thought(message) else []
            written, lost_parts = thought + rest, lost_parts - {REASONING}
        elif self._strict and (thought or REASONING in lost_parts):
            self._check_reasoning(index, prompt, unmatched, REASONING in lost_parts)
        if lost_parts:
            trace.omitted.add(index)
        if ASIDE in lost_parts:
            report(
                "the chat template has no place for the text beside a tool call, so calls are learned without it."
            )
        text = prompt + self.endings.closed(written, "tool_calls" in message)
        holes = [(len(prompt) + start, min(len(prompt) + end, len(text))) for start, end in holes]
        return Labelled(text, [(len(prompt), len(text))], holes)

    def _lost_parts(self, trace: _Trace, index: int) -> set[str]:
        """Those of an answer that the template leaves out. To lose its words, a call or its prompt is refused."""
        for number in trace.lost(0, index, (CONTENT, CALL), prompt=True) if self._strict else ():
            raise _unprinted(trace, number, f", and the answer in message {index + 1} may rest on it")
        parts = set()
        for number in trace.lost(index, index + 1, (CONTENT, CALL, ASIDE, REASONING)):
            if (part := trace.anchored.anchors[number].part) in (CONTENT, CALL) and self._strict:
                raise _unprinted(trace, number, ", so it cannot be learned")
            parts.add(part)
        return parts | {REASONING} if self._has_unprinted_reasoning(trace.messages[index]) else parts

    def _has_unprinted_reasoning(self, message: Mapping[str, Any]) -> bool:
        return bool(str(message.get(REASONING) or "").strip()) and not self._dialect.prints_reasoning

    def _check_reasoning(self, index: int, prompt: str, unmatched: str, is_lost: bool) -> None:
        """Without its reasoning, an answer would teach the model to skip thinking."""
        if self.endings.ends_thought(prompt) or (not is_lost and self.endings.tag.search(unmatched)):
            raise UnservableError(
                f"message {index + 1} has reasoning, but a server's prompt for it ends in {prompt[-40:]!r}, and then "
                "the model writes none. To learn the reasoning, turn it on with the template's own argument, such as "
                "--chat-template-kwargs '{\"enable_thinking\": true}'; some call it `thinking`. To leave the "
                "reasoning out, set that to false."
            )
        if is_lost:
            raise UnservableError(
                f"message {index + 1} has reasoning, which the chat template does not print. To learn it, use a "
                "--chat-template that does; most also print reasoning that stands in <think> tags in the answer's "
                "text. To leave it out, give --chat-template-kwargs '{\"enable_thinking\": false}'."
            )

    def _aligned(self, trace: _Trace, index: int, finished: str) -> tuple[str, str, list[Span]]:
        """The answer's text in `finished`, what only its prompt ends with, and its holes. Found by the anchors."""
        anchored = trace.anchored
        text, numbers, positions = anchored.locate(trace.marked(index + 1))
        is_own = [number in anchored.numbers[index] for number in numbers]
        # Its last run of anchors: a tool's reply may repeat the name of a call that has the same id.
        first = last = max((place for place, own in enumerate(is_own) if own), default=-1)
        while first > 0 and is_own[first - 1]:
            first -= 1
        if last >= 0:
            before, served = (
                positions[first - 1] if first else 0,
                anchored.pattern.split(trace.marked(index, True))[-1],
            )
            unmatched, length = self.endings.align(served, text[before : positions[first]])
            start = before + length
            if finished.endswith(written := text[start:]):
                own = {numbers[place]: positions[place] - start for place in range(first, last + 1)}
                return written, unmatched, hole_spans(anchored.holes.get(index, ()), written, own)
        raise UnservableError(
            f"message {index + 1} cannot be found in what the chat template prints, because that changes with the "
            "message's words. Use another --chat-template."
        )

    def _check_tools(self, trace: _Trace) -> None:
        """Data may also describe its tools in a message, for a template that has no place for them."""
        if not trace.tools or self._dialect.prints_tools[trace.messages[0]["role"] == "system"]:
            return
        fed = "".join(
            each["content"] for each in trace.messages if each["role"] in ("system", "developer", "user")
        )
        if not all(
            f'{tool.get("function", tool).get("name")}"' in fed.replace("'", '"') for tool in trace.tools
        ):
            raise UnservableError(
                "the chat template does not print the list of tools, and the answers may rest on it. Use a "
                "--chat-template that does, or remove the tools from the record."
            )


def _continues(earlier: Labelled, later: Labelled) -> bool:
    end = earlier.spans[-1][1]
    return end <= later.spans[0][0] and (
        later.text is earlier.text or later.text.startswith(earlier.text[:end])
    )


def _marks_thought(message: Mapping[str, Any]) -> bool:
    marks = message.get(UNLEARNED, {})
    return bool(marks.get(REASONING)) or any(
        start < message["content"].rfind(THOUGHT_ENDS) for start, _ in marks.get(CONTENT, ())
    )


def _unprinted(trace: _Trace, number: int, consequence: str) -> UnservableError:
    index, part = trace.anchored.anchors[number]
    what = "a tool call" if part == CALL else f"the role `{trace.messages[index]['role']}`"
    return UnservableError(
        f"the chat template does not print all of message {index + 1} ({what}){consequence}. Use a --chat-template "
        "that prints it, or remove it from the record."
    )
