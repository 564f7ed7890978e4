"""Recipes: TOML files that hold the options of both stages. docs/prep/recipes.md describes them."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from loftshard.base.documents import read_toml
from loftshard.base.errors import UserError
from loftshard.base.options import options_of, refuse_unknown_keys, table_values
from loftshard.format.layout import BIT_WIDTHS
from loftshard.quantize.settings import LoftqSettings, Rule


@dataclass(frozen=True)
class Recipe:
    description: str
    loftq: dict[str, Any]  # values for LoftqSettings, its rules among them
    world_size: int | None


def packaged_recipes() -> dict[str, Path]:
    files = (Path(str(entry)) for entry in resources.files("prep.pipelines").iterdir())
    return {path.stem: path for path in sorted(files) if path.suffix == ".toml"}


def load_recipe(pipeline: str) -> Recipe:
    """Read a packaged recipe by its name, or any other by its path."""
    packaged = packaged_recipes()
    path = packaged.get(pipeline, Path(pipeline).expanduser())
    if not path.is_file():
        raise UserError(
            f"There is no recipe {pipeline!r}. Give the path of a TOML file, or one of: {', '.join(packaged)}."
        )
    document = read_toml(path)
    for spec in options_of(LoftqSettings):
        if spec.name in document:
            raise UserError(f"{path}: `{spec.name}` belongs under [loftq]. Write that on a line above it.")
    refuse_unknown_keys(document, ("description", "loftq", "pack", "rule"), str(path))
    values = table_values(LoftqSettings, _table(document, "loftq", path), f"{path}, [loftq]")
    for name in values.keys() & {"out", "overwrite"}:
        raise UserError(f"{path}, [loftq]: a recipe cannot set `{name}`. Give --{name} on the command line.")
    values["rules"] = _rules(document.get("rule", []), path)
    try:
        LoftqSettings(**values)
    except UserError as error:
        raise UserError(f"{path}, [loftq]: {error}") from None
    pack = {key.replace("-", "_"): value for key, value in _table(document, "pack", path).items()}
    refuse_unknown_keys(pack, ("world_size",), f"{path}, [pack]")
    world_size = _whole_number(pack, "world_size", 1, f"{path}, [pack]")
    return Recipe(str(document.get("description", "")), values, world_size)


def _table(document: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    table = document.get(name, {})
    if not isinstance(table, dict):
        raise UserError(f"{path}: `{name}` must be a table. Write [{name}] on a line above its keys.")
    return table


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
