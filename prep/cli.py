"""The `prep` command. Torch is imported inside the commands, so that `--help` is instant."""

from pathlib import Path
from typing import Any

import click

from prep.commands.pack import PackSettings, run_pack
from prep.commands.plan import PlanSettings, run_plan
from prep.console import Commands
from prep.options import click_options, options_of, typed_values, user_path
from prep.settings import LoftqSettings

_FOLDER = click.argument(
    "folder", metavar="DIR", type=click.Path(), callback=lambda _, __, path: user_path(path)
)


def _echo_once(folder: Path) -> None:
    """Under torchrun every process returns the folder, and the first names it."""
    from prep.distributed import launched_as

    if launched_as()[0] == 0:
        click.echo(folder)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="loftshard")
def main() -> None:
    """Quantize a model once and cut it into one file per rank, ready for `train`."""


@main.command()
@click_options(LoftqSettings)
def loftq(**values: Any) -> None:
    """Stage one: fit low-bit codes Q and LoRA's A and B to a model."""
    settings = LoftqSettings(**values)
    from prep.commands.loftq import run_loftq

    _echo_once(run_loftq(settings))


@main.command()
@click_options(PackSettings)
def pack(**values: Any) -> None:
    """Stage two: write one file per rank, or reshard."""
    click.echo(run_pack(PackSettings(**values)))


@main.command()
@click.argument("pipeline", default="default")
@click_options(LoftqSettings, only=[spec.name for spec in options_of(LoftqSettings) if spec.name != "out"])
@click_options(PackSettings, only=["world_size", "out"])
def run(pipeline: str, world_size: int | None, out: str, **values: Any) -> None:
    """Both stages, from a recipe: a packaged one's name, or a TOML file.

    A flag that you type overrides the recipe.
    """
    from prep.commands.run import run_pipeline

    _echo_once(run_pipeline(pipeline, typed_values(values), world_size, user_path(out)))


@main.command()
@_FOLDER
def verify(folder: Path) -> None:
    """Check every file of a stage-one or shard folder."""
    from prep.commands.inspect import run_verify

    click.echo(run_verify(folder))


@main.command()
@_FOLDER
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every matrix.")
def inspect(folder: Path, as_json: bool) -> None:
    """Say what a stage-one or shard folder holds."""
    from prep.commands.inspect import run_inspect

    click.echo(run_inspect(folder, as_json))


@main.command()
@click_options(PlanSettings)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(as_json: bool, **values: Any) -> None:
    """Predict disk, RAM and memory per GPU from a model's config, and say what fits."""
    click.echo(run_plan(PlanSettings(**values), as_json))
