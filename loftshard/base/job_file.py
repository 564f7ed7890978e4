"""A job's file: TOML with a table of flags for each command. A recipe is one that has no more than `prep`'s."""

import os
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
# Of `prep loftq`'s options, those that other trainers take with the rest.
_OF_THE_SHARDS = ("bits", "rank", "alpha", "target_modules", "calibration", "revision", "add_tokens")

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

    @property
    def is_job(self) -> bool:
        return bool(self.tables or self.rules) and not self.is_flat

    def values(
        self, table: str, settings_class: type, typed: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The `typed` flags over a command's own table, and that over what the other tables imply."""
        if self.is_flat and table != TRAIN:
            key = next(iter(self.tables[TRAIN]))
            raise UserError(f"{self.path}: `{key}` belongs under [{table}]. Write that on a line above it.")
        where = str(self.path) if self.is_flat else f"{self.path}, [{table}]"
        own = self.tables.get(table, {})
        for key in filter(is_of_the_shards, own if table == TRAIN else ()):
            raise UserError(
                f"{where}: `{key}` belongs under [{LOFTQ}], and the flags of `train` under [{TRAIN}]."
            )
        typed = {name: value for name, value in (typed or {}).items() if value is not None}
        return self._implied(table, typed.get("run")) | table_values(settings_class, own, where) | typed

    def _implied(self, table: str, typed_run: Any) -> dict[str, Any]:
        """What one stage writes, the next reads, so a job names each folder once, and trusts its model once."""
        if not self.is_job:
            return {}
        shards = self._named((PACK, "out"), (TRAIN, "shards"))
        stage_one = self._named((LOFTQ, "out"), (PACK, "from")) or (shards and f"{shards}/loftq")
        run = typed_run or self._named((TRAIN, "out"), (EXPORT, "run")) or f"runs/{self.path.stem}"
        keys = ("trust_remote_code", "trust-remote-code")
        trust = {keys[0]: any(each.get(key) is True for each in self.tables.values() for key in keys)}
        implied: dict[str, dict[str, Any]] = {
            LOFTQ: {"model": self._named((LOFTQ, "model"), (TRAIN, "model")), "out": stage_one, **trust},
            PACK: {"from_": stage_one, "out": shards},
            TRAIN: {"shards": shards, "out": run, **trust},
            EXPORT: {"run": run, "out": f"exports/{os.path.basename(os.path.abspath(run))}", **trust},
        }
        return {name: value for name, value in implied[table].items() if value}

    def _named(self, *places: tuple[str, str]) -> str | None:
        found = [str(self.tables[table][key]) for table, key in places if key in self.tables.get(table, {})]
        if len({*map(Path, found)}) > 1:
            both = " and ".join(f"`{key}` under [{table}]" for table, key in places)
            raise UserError(f"{self.path}: {both} name the same thing, and differ. Remove one of them.")
        return found[0] if found else None


def is_of_the_shards(name: str) -> bool:
    """Whether a flag or a key that was given to `train` is one of `prep loftq`'s."""
    return name.lstrip("-").replace("-", "_") in _OF_THE_SHARDS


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
    # That option's value may be a table, too.
    others = (value for key, value in document.items() if key.replace("-", "_") != "chat_template_kwargs")
    if document and not (document.keys() & {*TABLES, _RULE} or any(map(_is_table, others))):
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
