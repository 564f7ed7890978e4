"""A conversation on a terminal. The answers go to stdout, and all else to stderr."""

import sys
from contextlib import suppress

import click

from prep.console import note
from prep.data.prompts import Prompt
from prep.data.record import Chat, Message, Pair
from prep.errors import UserError
from train.generate.generator import Generator

_CLEAR, _EXITS = "/clear", ("/exit", "/quit")


def converse(generator: Generator, system: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  With it, `input` has line editing and a history.

    _ = generator.model  # before the user has typed anything that a failure would waste
    if not generator.encoder.has_template:
        note("The model has no chat template, so each line is continued on its own.")
    note(f"Type a message. {_CLEAR} starts afresh, Ctrl-C stops an answer, and Ctrl-D or {_EXITS[0]} ends.")
    history: list[Message] = []
    turn = 0
    while (line := _read_line()).strip() not in _EXITS:
        if line.strip() == _CLEAR:
            history.clear()
        elif line.strip():
            try:
                kept, ids = _fitted(generator, history, line, system)
                answer = generator.stream(ids, turn)
            except UserError as error:
                note(f"Error: {error}")
            except KeyboardInterrupt:
                note("\nThat exchange is left out of the conversation.")
            else:
                history, turn = [*kept, _said("user", line), _said("assistant", answer.text)], turn + 1
                if not answer.finished:
                    note("The answer was cut short: --max-new-tokens sets its length.")


def _read_line() -> str:
    try:
        if sys.stdout.isatty():
            return input("> ")
        click.echo("> ", nl=False, err=True)
        return input()
    except (EOFError, KeyboardInterrupt):
        note("")
        return _EXITS[0]


def _fitted(
    generator: Generator, history: list[Message], line: str, system: str | None
) -> tuple[list[Message], list[int]]:
    """The latest exchanges that leave room for an answer, and the tokens of the prompt."""
    alone = generator.encode(Prompt(Pair(line, "")).with_system(system))
    room = generator.max_positions - min(generator.settings.max_new_tokens, generator.max_positions // 2)
    for start in range(0, len(history) if generator.encoder.has_template else 0, 2):
        chat = Prompt(Chat((*history[start:], _said("user", line)), (), where="the conversation"))
        if len(ids := generator.encoder.encode_prompt(chat.with_system(system).record)) <= room:
            return history[start:], ids
        note("The conversation has filled the model's context, so its oldest exchange is dropped.")
    return [], alone


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}
