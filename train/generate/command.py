"""`train generate`: answer one prompt, a file of them, or a conversation."""

from prep.console import note, warn
from prep.data.prompts import Prompt, PromptColumns, unanswered
from prep.data.read import read_as
from prep.data.record import Pair
from train.generate.conversation import converse
from train.generate.files import check_output, collect_prompts, writing_rows
from train.generate.generator import Generator
from train.settings import GenerateSettings


def generate(settings: GenerateSettings) -> None:
    if settings.input is not None:
        records = read_as(settings.input, settings, PromptColumns(settings, note))
        _answer_into_file(settings, collect_prompts(records, unanswered, settings.input, "a prompt"))
    elif not settings.prompt:
        converse(Generator(settings), settings.system)
    elif settings.output:
        _answer_into_file(settings, [Prompt(Pair(settings.prompt, ""))])
    else:
        generator = Generator(settings)
        generator.stream(generator.encode(Prompt(Pair(settings.prompt, "")).with_system(settings.system)))


def _answer_into_file(settings: GenerateSettings, prompts: list[Prompt]) -> None:
    if settings.output:
        check_output(settings.output, [settings.input] if settings.input else [])
    prompts = [prompt.with_system(settings.system) for prompt in prompts]
    generator, cut = Generator(settings), 0
    answers = generator.answer_all([generator.encode(prompt) for prompt in prompts])
    with writing_rows(settings.output) as write:
        for prompt, answer in zip(prompts, answers, strict=True):
            write(prompt.as_json() | answer.as_json())
            cut += not answer.finished
    if cut:
        warn(f"{cut:,} of {len(prompts):,} answers were cut short. Raise --max-new-tokens.")
    if settings.output:
        note(f"Wrote {len(prompts):,} answer(s) to {settings.output}.")
