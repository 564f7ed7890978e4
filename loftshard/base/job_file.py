"""A job's file: TOML with a table of flags for each command. A recipe is one that has no more than `prep`'s."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from loftshard.base.documents import read_toml
from loftshard.base.errors import UserError
from loftshard.base.options import refuse_unknown_keys, table_values, user_path

LOFTQ, PACK, TRAIN, EXPORT = TABLES = ("loftq", "pack", "train", "export")
_RULE, _DESCRIPTION = "rule", "description"

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A job's TOML file, whose table for this command holds flags. Those that you type override them.",
)


@dataclass(frozen=True)
class JobFile:
    path: Path = Path()
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    rules: Any = ()  # as written; `prep` reads them
    description: str = ""
    is_flat: bool = False  # It has no tables, and only `train`'s flags.

    def values(self, table: str, settings_class: type) -> dict[str, Any]:
        """A command's own table, over the names that the other tables imply."""
        if self.is_flat and table != TRAIN:
            key = next(iter(self.tables[TRAIN]))
            raise UserError(f"{self.path}: `{key}` belongs under [{table}]. Write that on a line above it.")
        where = str(self.path) if self.is_flat else f"{self.path}, [{table}]"
        return self._implied(table) | table_values(settings_class, self.tables.get(table, {}), where)

    def _implied(self, table: str) -> dict[str, Any]:
        """What one stage writes, the next reads, so a job names each folder once."""
        if self.is_flat or not self.tables:
            return {}
        shards, run = self._named((PACK, "out"), (TRAIN, "shards")), self._named((TRAIN, "out"))
        stage_one = self._named((LOFTQ, "out"), (PACK, "from")) or (shards and f"{shards}/loftq")
        run = run or f"runs/{self.path.stem}"
        implied: dict[str, dict[str, Any]] = {
            LOFTQ: {"model": self._named((LOFTQ, "model"), (TRAIN, "model")), "out": stage_one},
            PACK: {"from_": stage_one, "out": shards},
            TRAIN: {"shards": shards, "out": run},
            EXPORT: {"run": run, "out": f"exports/{self.path.stem}"},
        }
        return {name: value for name, value in implied[table].items() if value}

    def _named(self, *places: tuple[str, str]) -> str | None:
        found = [str(self.tables[table][key]) for table, key in places if key in self.tables.get(table, {})]
        if len({*map(Path, found)}) > 1:
            both = " and ".join(f"`{key}` under [{table}]" for table, key in places)
            raise UserError(f"{self.path}: {both} name the same thing, and differ. Remove one of them.")
        return found[0] if found else None


def read_job(path: Path | None) -> JobFile:
    """With no path, a job that says nothing."""
    if path is None:
        return JobFile()
    path = user_path(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise UserError(
            f"{path} is not TOML, and another tool's config does not carry over. Write a job's file with a [train] "
            'table of flags, such as model = "OWNER/NAME" and data = "train.jsonl". pipelines/chat.toml is an example.'
        )
    document = read_toml(path)
    description = str(document.pop(_DESCRIPTION, ""))
    if document and not (document.keys() & {*TABLES, _RULE} or any(map(_is_table, document.values()))):
        return JobFile(path, {TRAIN: document}, description=description, is_flat=True)
    rules = document.pop(_RULE, [])
    for name, table in document.items():
        if not _is_table(table):
            remedy = (
                f"Write [{name}] on a line above its keys"
                if name in TABLES
                else "Move it under its command's"
            )
            raise UserError(f"{path}: `{name}` must be a table, or be in one. {remedy}.")
        refuse_unknown_keys([name], (*TABLES, _RULE), str(path))
        if "overwrite" in table:
            raise UserError(
                f"{path}, [{name}]: a file cannot set `overwrite`. Give that command --overwrite."
            )
    return JobFile(path, document, rules, description)


def _is_table(value: Any) -> bool:
    return isinstance(value, dict)
