"""The `train` command. Torch is imported inside the commands, so that `--help` is instant."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from loftshard.base.distributed import world_from_environment
from loftshard.base.errors import UserError
from loftshard.base.options import GroupedCommands, click_options, typed_values, user_path
from loftshard.data.settings import DataSettings
from loftshard.export.settings import ExportSettings
from loftshard.run.settings import (
    GENERATE_OPTIONS,
    EvalSettings,
    GenerateSettings,
    ModelSettings,
    TrainSettings,
)

_JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_RESULT = (
    "Loss {loss:.4f}, perplexity {perplexity:.3f}, over {tokens:,} supervised tokens. "
    "Token accuracy {token_accuracy:.1%}."
)
_PAIRS_RESULT = (
    "DPO loss {loss:.4f}, reward accuracy {reward_accuracy:.1%}, reward margin {reward_margin:.3f}. The chosen "
    "answers have perplexity {perplexity:.3f} and token accuracy {token_accuracy:.1%}, over {tokens:,} tokens."
)
_MATCH_RESULT = "Exact match {exact_match:.1%}, {matches:,} of {prompts:,}. The answers are in {answers}."


@click.group(
    cls=GroupedCommands,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="loftshard")
@click_options(TrainSettings)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A TOML file of these options. Flags override it.",
)
@click.option("--local_rank", type=int, hidden=True, expose_value=False)  # the DeepSpeed launcher passes it
@click.pass_context
def main(context: click.Context, config: Path | None, **values: Any) -> None:
    """Fine-tune the shards that `prep pack` wrote, under DeepSpeed ZeRO-3.

    No launcher is needed on one machine: `train` starts one process per shard file, or --world-size of them.
    For example:

    \b
      train --shards out/ --data train.jsonl --out runs/first
    """
    typed = typed_values(values)
    if context.invoked_subcommand:
        if typed or config:
            raise UserError(
                f"Put the options after the command: train {context.invoked_subcommand} --shards ..."
            )
        return
    from train.launcher.job import run_job
    from train.preflight import resolve_train_settings

    if run := run_job(resolve_train_settings(typed, config)):
        click.echo(run)


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click_options(ModelSettings, only=["shards"])
@click_options(DataSettings)
@_JSON
def data(files: tuple[str, ...], shards: str, as_json: bool, **values: Any) -> None:
    """Preview how a data file is tokenized, labelled and packed.

    Prints counts, lengths, and the first example with its supervised tokens marked.
    """
    from loftshard.format.hub import open_folder
    from train.data.show import show_data

    show_data(files, open_folder(user_path(shards)).path, DataSettings(**values), as_json)


@main.command("eval")
@click_options(EvalSettings)
@_JSON
def evaluate(as_json: bool, **values: Any) -> None:
    """Compute loss, perplexity and token accuracy on a data file, or DPO's rewards on pairs.

    With --generate, also answer each prompt and match the answers with the references.
    """
    from train.generate.score import Scorer
    from train.launcher.job import run_job
    from train.preflight import resolve_eval_settings

    settings = resolve_eval_settings(typed_values(values))
    world = world_from_environment()
    scorer = Scorer(settings) if settings.generate and (world is None or world.is_main) else None
    if not (result := run_job(scorer.settings if scorer else settings)):
        return
    text = _PAIRS_RESULT if "reward_margin" in result else _RESULT
    if scorer or not as_json:  # now, in case the answers fail
        click.echo(text.format(**result), err=as_json)
    if scorer:
        result |= scorer.score()
    if scorer or as_json:
        click.echo(json.dumps(result) if as_json else _MATCH_RESULT.format(**result))


@main.command()
@click_options(GenerateSettings, only=GENERATE_OPTIONS)
def generate(**values: Any) -> None:
    """Generate text from the quantized model and its adapter.

    Answers --prompt, or each prompt of --input. With neither, on a terminal, it holds a conversation. Runs in one
    process, which holds the whole quantized model.
    """
    settings = GenerateSettings(**values)
    converses = settings.prompt is None and not settings.output and sys.stdin.isatty()
    if not (settings.prompt or settings.input is not None or converses):
        raise UserError(
            "`train generate` needs --prompt TEXT or --input FILE. A conversation needs a terminal, and no --output."
        )
    from train.generate import command

    command.generate(settings)


@main.command("export")
@click_options(ExportSettings)
def export_model(**values: Any) -> None:
    """Export a run: as an adapter, a merged model, GGUF or W4A16."""
    settings = ExportSettings(**values)
    from loftshard.export.command import export

    click.echo(export(settings))
