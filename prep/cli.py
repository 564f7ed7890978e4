"""The `prep` command. Torch is imported inside the commands, so that `--help` is instant."""

from pathlib import Path
from typing import Any

import click

from loftshard.base.job_file import PACK, config_option, read_job
from loftshard.base.options import GroupedCommands, click_options, options_of, typed_values, user_path
from loftshard.quantize.settings import LoftqSettings
from prep.commands.pack import run_pack
from prep.commands.plan import run_plan
from prep.recipe import loftq_values
from prep.settings import PackSettings, PlanSettings

_FOLDER = click.argument(
    "folder", metavar="DIR", type=click.Path(), callback=lambda _, __, path: user_path(path)
)


def _echo_once(folder: Path) -> None:
    """Under torchrun every process returns the folder, and the first names it."""
    from loftshard.base.distributed import is_main_process

    if is_main_process():
        click.echo(folder)


@click.group(cls=GroupedCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="loftshard")
def main() -> None:
    """Quantize a model once and shard it for `train`.

    Run `prep loftq` and then `prep pack`, or `prep run` for both. `prep plan` says what will fit.
    """


@main.command()
@click_options(LoftqSettings)
@config_option
def loftq(config: Path | None, **values: Any) -> None:
    """Quantize a model and initialize its LoRA adapter (stage one).

    The adapter is initialized to cancel the quantization error. The model is processed one layer at a
    time. If the command is interrupted, run it again to resume.
    """
    settings = LoftqSettings(**loftq_values(read_job(config)) | typed_values(values))
    from prep.commands.loftq import run_loftq

    _echo_once(run_loftq(settings))


@main.command()
@click_options(PackSettings)
@config_option
def pack(config: Path | None, **values: Any) -> None:
    """Shard a quantized model into one file per GPU (stage two).

    Each file holds one rank's ZeRO-3 partitions. Give shards as --from to reshard them for another
    number of GPUs.
    """
    click.echo(run_pack(PackSettings(**read_job(config).values(PACK, PackSettings, typed_values(values)))))


@main.command()
@click.argument("pipeline", default="default")
@click_options(LoftqSettings, only=[spec.name for spec in options_of(LoftqSettings) if spec.name != "out"])
@click_options(PackSettings, only=["world_size", "out"])
def run(pipeline: str, world_size: int | None, **values: Any) -> None:
    """Run `prep loftq` and `prep pack` from a recipe.

    PIPELINE is a job's TOML file or a built-in recipe: default, compact, smallest, plain, lora16 or full.
    Flags override the recipe. The quantized model goes to OUT/loftq and the shards to OUT.
    """
    from prep.commands.run import run_pipeline

    out = (typed := typed_values(values)).pop("out", None)
    _echo_once(run_pipeline(pipeline, typed, world_size, None if out is None else user_path(out)))


@main.command()
@_FOLDER
def verify(folder: Path) -> None:
    """Check a quantized model or shards against their checksums.

    DIR is the output of `prep loftq` or `prep pack`. Every damaged, missing or foreign file is named.
    """
    from prep.commands.inspect import run_verify

    click.echo(run_verify(folder))


@main.command()
@_FOLDER
@click.option(
    "--json", "as_json", is_flag=True, help="Print the summary as JSON, with an entry for every matrix."
)
def inspect(folder: Path, as_json: bool) -> None:
    """Summarize a quantized model or shards.

    DIR is the output of `prep loftq` or `prep pack`.
    """
    from prep.commands.inspect import run_inspect

    click.echo(run_inspect(folder, as_json))


@main.command()
@click_options(PlanSettings)
@click.option("--json", "as_json", is_flag=True, help="Print the estimates as JSON.")
def plan(as_json: bool, **values: Any) -> None:
    """Estimate GPU memory, RAM and disk space, and say what fits.

    Only the model's config is read; no weights are downloaded.
    """
    click.echo(run_plan(PlanSettings(**values), as_json))
