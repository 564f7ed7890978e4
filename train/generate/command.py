"""`train generate`: answer one prompt, a file of them, or a conversation."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.data.answers import Answer
from loftshard.data.prompts import Prompt, PromptColumns, unanswered
from loftshard.data.read import read_as
from loftshard.data.record import REASONING, Chat, Message, Pair
from loftshard.data.schema.images import with_images
from train.generate.answers import collect_prompts, warn_of_cut_answers
from train.generate.generator import LONGEST_ANSWER, Generator
from train.generate.output import check_output, writing_rows
from train.settings import GenerateSettings


def generate(settings: GenerateSettings) -> None:
    if settings.weights.run is None:
        note("No --run is given, so the answers are those of the untrained model.")
    if settings.input is not None:
        records = read_as(settings.input, settings.records, PromptColumns(settings.records, note))
        _answer_into_file(settings, collect_prompts(records, unanswered, settings.input, "a prompt"))
    elif not settings.prompt:
        converse(Generator(settings), settings.system)
    elif settings.answers.output:
        _answer_into_file(settings, [_typed_prompt(settings.prompt, settings.image)])
    else:
        generator = Generator(settings)
        prompt = _typed_prompt(settings.prompt, settings.image).with_system(settings.system)
        _stream(generator, generator.encode(prompt))


def _typed_prompt(text: str, images: tuple[str, ...]) -> Prompt:
    if not images:
        return Prompt(Pair(text, ""))
    chat = with_images(Chat((_said("user", text),), (), where="--image"), images, Path.cwd())
    assert isinstance(chat, Chat)
    return Prompt(chat)


def _stream(generator: Generator, prompt: list[int], turn: int = 0) -> Answer:
    answer = generator.stream(prompt, turn)
    if not answer.finished:
        limit = generator.settings.answers.max_new_tokens
        note(f"The answer was cut short{' at --max-new-tokens' if limit else ', since it does not stop'}.")
    return answer


def _answer_into_file(settings: GenerateSettings, prompts: list[Prompt]) -> None:
    generator, cut = Generator(settings), 0
    prompts = [prompt.with_system(settings.system) for prompt in prompts]
    if output := settings.answers.output:
        check_output(
            output, prompts, [settings.input] if settings.input else [], generator.run, generator.folder.path
        )
    answers = generator.answer_all([generator.encode(prompt) for prompt in prompts])
    with writing_rows(output) as write:
        for prompt, answer in zip(prompts, answers, strict=True):
            write(prompt.as_json() | answer.as_json())
            cut += not answer.finished
    warn_of_cut_answers(cut, len(prompts), settings.answers.max_new_tokens)
    if output:
        note(f"Wrote {len(prompts):,} answer(s) to {output}.")


_CLEAR, _EXITS = "/clear", ("/exit", "/quit")


def converse(generator: Generator, system: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  With it, `input` has line editing and a history.

    _ = generator.decoder  # before the user has typed anything that a failure would waste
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
                answer = _stream(generator, ids, turn)
            except UserError as error:
                note(f"Error: {error}")
            except KeyboardInterrupt:
                note("\nThat exchange is left out of the conversation.")
            else:
                thought = {REASONING: answer.reasoning} if answer.reasoning else {}
                history = [*kept, _said("user", line), {**_said("assistant", answer.text), **thought}]
                turn += 1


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
    room = generator.max_positions - min(
        generator.settings.answers.max_new_tokens or LONGEST_ANSWER, generator.max_positions // 2
    )
    for start in range(0, len(history) if generator.encoder.has_template else 0, 2):
        chat = Prompt(Chat((*history[start:], _said("user", line)), (), where="the conversation"))
        if len(ids := generator.encoder.encode_prompt(chat.with_system(system).record)) <= room:
            return history[start:], ids
        note("The conversation has filled the model's context, so its oldest exchange is dropped.")
    return [], alone


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}
