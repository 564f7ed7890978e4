"""Rewrite the tables of options in commands.md from the commands themselves: `make docs`."""

import re
from pathlib import Path

import click

from prep.cli import main as prep
from prep.options import Group, grouped
from train.cli import main as train

PAGE = Path(__file__).with_name("commands.md")


def table(title: str) -> str:
    """`title` is a command as it is typed, or `data` for the options that all readers of data share."""
    program, _, name = ("train data" if title == "data" else title).partition(" ")
    group = {"prep": prep, "train": train}[program]
    groups = grouped((group.commands[name] if name else group).params)
    if title == "data":
        groups = {Group.DATA_FORMAT: groups[Group.DATA_FORMAT]}
    elif len(groups.get(Group.DATA_FORMAT, ())) > 1:
        del groups[Group.DATA_FORMAT]
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for heading, options in groups.items():
        if len(groups) > 1:
            rows.append(f"| **{heading.value}** | | |")
        rows += [_row(option) for option in options if option.expose_value]
    return "\n".join(rows)


def _row(option: click.Option) -> str:
    flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    default = f"`{option.default}`" if option.show_default and not option.is_flag else ""
    choices = getattr(option.type, "choices", ())
    meaning = (option.help or "") + (f" One of: {', '.join(choices)}." if choices else "")
    return f"| {flags} | {default} | {meaning} |"


def with_current_tables(text: str) -> str:
    pattern = re.compile(r"(<!-- options: ([\w ]+) -->\n)(?:\|.*\n)*")
    return pattern.sub(lambda match: f"{match[1]}{table(match[2])}\n", text)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
