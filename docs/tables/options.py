"""Tables of options, from the commands themselves."""

import click

from loftshard.base.options import Group, grouped
from prep.cli import main as prep
from train.cli import main as train


def option_table(title: str) -> list[list[str]]:
    """`title` is a command as it is typed, or `data` for the options that all readers of data share."""
    program, _, name = ("train data" if title == "data" else title).partition(" ")
    command = {"prep": prep, "train": train}[program]
    groups = grouped((command.commands[name] if name else command).params)
    if title == "data":
        groups = {Group.DATA_FORMAT: groups[Group.DATA_FORMAT]}
    elif len(groups.get(Group.DATA_FORMAT, ())) > 1:
        del groups[Group.DATA_FORMAT]  # They have their own table.
    rows = [["Option", "Default", "Meaning"]]
    for heading, options in groups.items():
        if len(groups) > 1:
            rows.append([f"**{heading.value}**", "", ""])
        rows += [_row(option) for option in options if option.expose_value]
    return rows


def _row(option: click.Option) -> list[str]:
    flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    default = f"`{option.default}`" if option.show_default and not option.is_flag else ""
    choices = getattr(option.type, "choices", ())
    return [flags, default, (option.help or "") + (f" One of: {', '.join(choices)}." if choices else "")]
