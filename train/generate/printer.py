"""Print an answer while it is being written: its reasoning to stderr, and the answer itself to stdout."""

import sys
from collections.abc import Sequence

import click

from loftshard.base.console import printable
from loftshard.data.answers import Answer, AnswerReader

_CONTEXT = 8  # tokens, within which a tokenizer's spelling of one may depend on those before it


class Printer:
    def __init__(self, reader: AnswerReader, prompt: Sequence[int]) -> None:
        self._reader, self._in_thought = reader, reader.opens_thought(prompt)
        self._text, self._spelled = "", 0  # the text of so many tokens
        self._shown = {"reasoning": "", "answer": ""}

    def show(self, written: Sequence[int]) -> None:
        """Holds back the end, which may yet turn out to be a mark or the end of the turn."""
        reader, start = self._reader, max(self._spelled - _CONTEXT, 0)
        new = reader.spell(written[start:])[len(reader.spell(written[start : self._spelled])) :]
        if written[-1] in reader.stop_ids or new.endswith("\ufffd"):  # which is a part of a character
            return
        self._text, self._spelled = self._text + new, len(written)
        if reader.stop_text and reader.stop_text in self._text:
            return
        so_far = reader.parted(self._text, False, self._in_thought)
        if answer := so_far.text[: -reader.longest_mark]:
            self._print("reasoning", so_far.reasoning and so_far.reasoning + "\n\n")
            self._print("answer", answer)
        else:
            self._print("reasoning", so_far.reasoning[: -reader.longest_mark])

    def finish(self, answer: Answer) -> None:
        self._print("reasoning", answer.reasoning and answer.reasoning + "\n\n")
        self._print("answer", answer.text + "\n")

    def _print(self, part: str, text: str) -> None:
        shown, err = self._shown[part], part == "reasoning"
        if shown.startswith(text):
            return
        # A closing mark with no opening one shows only late that the text before it was reasoning.
        new = text[len(shown) :] if text.startswith(shown) else "\n" + text
        on_terminal = (sys.stderr if err else sys.stdout).isatty()
        click.echo(printable(new) if on_terminal else new, nl=False, err=err, color=True)
        self._shown[part] = text
