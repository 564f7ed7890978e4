"""Tables of options, from the commands themselves. One that several commands take alike is listed once."""

from collections import defaultdict

import click

from loftshard.base.options import Group, grouped
from prep.cli import main as prep
from train.cli import main as train

SHARED = "shared"
_COMMANDS = {
    **{f"prep {name}": prep.commands[name] for name in ("loftq", "pack", "plan")},
    "train": train,
    **{f"train {name}": train.commands[name] for name in ("data", "eval", "generate", "export")},
}


def option_table(title: str) -> list[list[str]]:
    """`title` is a command as it is typed, or `shared`."""
    takers: dict[Group, dict[tuple[str, ...], list[str]]] = {group: defaultdict(list) for group in Group}
    for name, command in _COMMANDS.items():
        for group, options in grouped(command.params).items():
            for option in options:
                if option.expose_value:
                    takers[group][_row(option)].append(name)
    rows = [["Option", "Default", "Meaning", *(["Commands"] if title == SHARED else [])]]
    for options in takers.values():
        for row, names in options.items():
            if title == SHARED and len(names) > 1:
                rows.append([*row, ", ".join(name.split()[-1] for name in names)])
            elif names == [title]:
                rows.append(list(row))
    return rows


def _row(option: click.Option) -> tuple[str, ...]:
    flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    default = f"`{option.default}`" if option.show_default and not option.is_flag else ""
    choices = getattr(option.type, "choices", ())
    return flags, default, (option.help or "") + (f" One of: {', '.join(choices)}." if choices else "")
