"""Recipes: jobs' files as `prep` reads them. docs/prep/recipes.md describes them."""

from importlib import resources
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.base.job_file import LOFTQ, JobFile, read_job
from loftshard.base.options import refuse_unknown_keys
from loftshard.format.layout import BIT_WIDTHS
from loftshard.quantize.settings import LoftqSettings, Rule


def packaged_recipes() -> dict[str, Path]:
    files = (Path(str(entry)) for entry in resources.files("prep.pipelines").iterdir())
    return {path.stem: path for path in sorted(files) if path.suffix == ".toml"}


def load_recipe(pipeline: str) -> JobFile:
    """Read a packaged recipe by its name, or any other by its path."""
    packaged = packaged_recipes()
    path = packaged.get(pipeline, Path(pipeline).expanduser())
    if not path.is_file():
        raise UserError(
            f"There is no recipe {pipeline!r}. Give the path of a TOML file, or one of: {', '.join(packaged)}."
        )
    return read_job(path)


def loftq_values(job: JobFile) -> dict[str, Any]:
    """For `LoftqSettings`, with the rules among them."""
    values = job.values(LOFTQ, LoftqSettings)
    if job.rules:
        values["rules"] = _rules(job.rules, job.path)
    try:
        LoftqSettings(**values)
    except UserError as error:
        raise UserError(f"{job.path}, [loftq]: {error}") from None
    return values


def _rules(entries: Any, path: Path) -> tuple[Rule, ...]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{path}: write each rule under its own [[rule]] line.")
    return tuple(_rule(entry, f"{path}, rule {number}") for number, entry in enumerate(entries, 1))


def _rule(entry: dict[str, Any], where: str) -> Rule:
    refuse_unknown_keys(entry, ("match", "bits", "rank"), where)
    if not isinstance(entry.get("match"), str) or not entry["match"]:
        raise UserError(f'{where}: say which matrices it is for, as in match = "down_proj".')
    bits, lora_rank = _whole_number(entry, "bits", 2, where), _whole_number(entry, "rank", 0, where)
    if bits is None and lora_rank is None:
        raise UserError(f"{where} changes nothing. Give it `bits`, `rank` or both.")
    if bits is not None and bits not in BIT_WIDTHS:
        raise UserError(f"{where}: `bits` must be one of {', '.join(map(str, BIT_WIDTHS))}, not {bits}.")
    return Rule(entry["match"], bits, lora_rank)


def _whole_number(table: dict[str, Any], key: str, minimum: int, where: str) -> int | None:
    value = table.get(key)
    if value is not None and (type(value) is not int or not minimum <= value < 2**63):
        raise UserError(f"{where}: `{key}` must be a whole number of at least {minimum}, not {value!r}.")
    return value
