"""The `train` command. Torch is imported inside the commands, so that `--help` is instant."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from loftshard.base.distributed import is_main_process
from loftshard.base.errors import UserError
from loftshard.base.job_file import EXPORT, config_option, is_of_the_shards, read_job
from loftshard.base.options import GroupedCommands, click_options, from_values, typed_values, user_path
from loftshard.export.settings import ExportSettings
from loftshard.objectives.table import OBJECTIVES
from train.settings import EvalSettings, GenerateSettings, PipelineSettings, PreviewSettings

_JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_MATCH_RESULT = "Exact match {exact_match:.1%}, {matches:,} of {prompts:,}. The answers are in {answers}."


class _Train(GroupedCommands):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if is_of_the_shards(flag := error.option_name):
                ctx.fail(
                    f"{flag} is a flag of `prep`. Put it under [loftq] in a job's file, for --config. Or give it to "
                    "`prep run --model ...` first, and `train` takes those shards."
                )
            raise


@click.group(
    cls=_Train,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="loftshard")
@click_options(PipelineSettings)
@config_option
@click.option("--local_rank", type=int, hidden=True, expose_value=False)  # the DeepSpeed launcher passes it
@click.pass_context
def main(context: click.Context, config: Path | None, **values: Any) -> None:
    """Fine-tune a model, or the shards that `prep pack` wrote, under DeepSpeed ZeRO-3.

    No launcher is needed on one machine: `train` starts one process per GPU, or --world-size of them.
    With --config it runs a whole job, and goes on where that stopped. For example:

    \b
      train --model OWNER/NAME --data train.jsonl
      train --shards out/ --data train.jsonl --out runs/first
      train --config job.toml
    """
    typed = typed_values(values)
    if context.invoked_subcommand:
        if typed or config:
            raise UserError(
                f"Put the options after the command: train {context.invoked_subcommand} --shards ..."
            )
        return
    from train.pipeline import Pipeline

    pipeline = Pipeline(typed, config)
    if run := pipeline.train():
        click.echo(run)
        if exported := pipeline.export(run):
            click.echo(exported)


def _with_shards(values: dict[str, Any]) -> dict[str, Any]:
    from loftshard.run.folder import Run

    return Run(user_path(str(values["run"]))).with_shards(values) if values.get("run") else values


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click_options(PreviewSettings)
@_JSON
def data(files: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Preview how a data file is tokenized, labelled and packed.

    Prints counts, lengths, and the first example with its supervised tokens marked.
    """
    from loftshard.data.locate import split_weight
    from loftshard.format.hub import open_folder
    from train.data.show import show_data
    from train.resolve import suited_objective

    settings = from_values(PreviewSettings, values)
    folder, name = open_folder(settings.model.shards), settings.objective
    objective = OBJECTIVES[name] if name else suited_objective(split_weight(files[0])[0], settings.dataset)
    show_data(files, folder.path, objective().reading(settings.dataset), as_json)


@main.command("eval")
@click_options(EvalSettings)
@_JSON
def evaluate(as_json: bool, **values: Any) -> None:
    """Compute loss, perplexity and token accuracy on a data file, or the rewards of DPO or GRPO.

    With --generate, also answer each prompt and match the answers with the references.
    """
    from train.generate.answers import Scorer
    from train.launcher.spawn import checked_job, run_job
    from train.resolve import resolve_evaluation

    job = checked_job(lambda: resolve_evaluation(typed_values(values)))
    scorer = Scorer(job) if job.settings.generate and is_main_process() else None
    if not (result := run_job(job)):
        return
    if scorer or not as_json:  # now, in case the answers fail
        click.echo(job.settings.objective.result_text(result), err=as_json)
    if scorer:
        result |= scorer.score()
    if scorer or as_json:
        click.echo(json.dumps(result) if as_json else _MATCH_RESULT.format(**result))


@main.command()
@click_options(GenerateSettings)
def generate(**values: Any) -> None:
    """Generate text from the quantized model and its adapter.

    Answers --prompt, or each prompt of --input. With neither, on a terminal, it holds a conversation. Runs in one
    process, which holds the whole quantized model.
    """
    settings = from_values(GenerateSettings, _with_shards(typed_values(values)))
    converses = settings.prompt is None and not settings.answers.output and sys.stdin.isatty()
    if not (settings.prompt or settings.input is not None or converses):
        raise UserError(
            "`train generate` needs --prompt TEXT or --input FILE. A conversation needs a terminal, and no --output."
        )
    from train.generate import command

    command.generate(settings)


@main.command("export")
@click_options(ExportSettings)
@config_option
def export_model(config: Path | None, **values: Any) -> None:
    """Export a run: as an adapter, a merged model, GGUF or W4A16."""
    given = read_job(config).values(EXPORT, ExportSettings, typed_values(values))
    settings = ExportSettings(**_with_shards(given))
    from loftshard.export.command import export

    click.echo(export(settings))
