"""Rewrite the tables of options in commands.md from the commands themselves: `make docs`."""

import re
from pathlib import Path

import click

from prep.cli import main as prep
from prep.data.settings import RecordSettings
from prep.options import options_of
from train.cli import main as train

PAGE = Path(__file__).with_name("commands.md")
_DATA_OPTIONS = {spec.name for spec in options_of(RecordSettings)}


def table(title: str) -> str:
    """`title` is a command as it is typed, or `data` for the options that all readers of data share."""
    program, _, name = ("train data" if title == "data" else title).partition(" ")
    group = {"prep": prep, "train": train}[program]
    options = [p for p in (group.commands[name] if name else group).params if isinstance(p, click.Option)]
    reads_data = {option.name for option in options} >= _DATA_OPTIONS
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for option in options:
        if option.expose_value and (reads_data and option.name in _DATA_OPTIONS) == (title == "data"):
            flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
            default = f"`{option.default}`" if option.show_default and not option.is_flag else ""
            choices = getattr(option.type, "choices", ())
            meaning = (option.help or "") + (f" One of: {', '.join(choices)}." if choices else "")
            rows.append(f"| {flags} | {default} | {meaning} |")
    return "\n".join(rows)


def with_current_tables(text: str) -> str:
    pattern = re.compile(r"(<!-- options: ([\w ]+) -->\n)(?:\|.*\n)*")
    return pattern.sub(lambda match: f"{match[1]}{table(match[2])}\n", text)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
