"""Declare an option once, as a dataclass field; the command line, TOML files and docs read it from there."""

import dataclasses
import difflib
import enum
import math
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from loftshard.base.console import Commands
from loftshard.base.errors import UserError

Settings = TypeVar("Settings")
Command = TypeVar("Command", bound=Callable[..., Any])

_LARGEST_INT = 2**63 - 1


class Group(enum.Enum):
    """The headings of `--help` and of docs/commands.md, in the order in which they appear."""

    MODEL = "Model"
    HARDWARE = "Hardware"
    QUANTIZATION = "Quantization"
    ADAPTER = "LoRA adapter"
    CALIBRATION = "Calibration"
    DATA = "Data"
    BATCHES = "Batch size and training length"
    OPTIMIZER = "Optimizer"
    BADAM = "BAdam (with --optimizer badam)"
    TRAINABLE = "Trainable parameters"
    PERFORMANCE = "Memory and speed"
    EVALUATION = "Evaluation"
    GENERATION = "Generation"
    OUTPUT = "Output"
    DATA_FORMAT = "Data format"
    OTHER = "Other options"


@dataclasses.dataclass(frozen=True)
class Option:
    """One option. The field `seq_len` is the flag `--seq-len` and the TOML key `seq_len`."""

    help: str
    group: Group = Group.OTHER
    choices: tuple[str, ...] | None = None
    minimum: float | None = None
    maximum: float | None = None
    metavar: str | None = None
    name: str = ""
    default: Any = None
    kind: type = str
    repeated: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that is an option.

    `details` are `group` (its heading in `--help`), `choices`, `minimum`, `maximum` and `metavar`.
    The field's type is bool, int, float, str or Path, that or None, or `tuple[str, ...]` for a flag
    that may be repeated.
    """
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def options_of(settings_class: type) -> list[Option]:
    hints = typing.get_type_hints(settings_class)
    found = []
    for field in dataclasses.fields(settings_class):
        if "option" not in field.metadata:
            continue
        hint = hints[field.name]
        repeated = typing.get_origin(hint) is tuple
        if repeated or isinstance(hint, types.UnionType):
            hint = typing.get_args(hint)[0]
        found.append(
            dataclasses.replace(
                field.metadata["option"], name=field.name, default=field.default, kind=hint, repeated=repeated
            )
        )
    return found


def validate(settings: Any) -> None:
    """Check each option's type, range and choices. Settings classes call this in `__post_init__`."""
    for spec in options_of(type(settings)):
        value = getattr(settings, spec.name)
        if value is None and spec.default is None:
            continue
        if spec.repeated:
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            value = tuple(_checked(spec, item) for item in items)
        else:
            value = _checked(spec, value)
        object.__setattr__(settings, spec.name, value)


def user_path(path: str | os.PathLike[str]) -> Path:
    """No shell has expanded a `~` that comes from a settings file, from make or from a program."""
    return Path(os.path.expanduser(path))


def _checked(spec: Option, value: Any) -> Any:
    if (
        type(value) is int and abs(value) > _LARGEST_INT
    ):  # Arithmetic on it would overflow a float or a tensor.
        raise UserError(f"{spec.flag} is out of range: it has more than 18 digits. Check it.")
    # A number or a word, and TOML needs no quotes for it.
    if type(value) is int and spec.metavar in ("LAYERS", "N|best"):
        value = str(value)
    convertible = {float: int, Path: str, str: Path}.get(spec.kind)
    if convertible and isinstance(value, convertible) and not isinstance(value, bool):
        value = spec.kind(value)
    if not isinstance(value, spec.kind) or (isinstance(value, bool) and spec.kind is not bool):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(spec.kind, "text")
        raise UserError(f"{spec.flag} must be {wanted}, not {value!r}.")
    if spec.kind is Path:
        return user_path(str(value))
    checked: Any = value
    if spec.kind is float and not math.isfinite(checked):
        raise UserError(f"{spec.flag} must be a finite number, not {value}.")
    if spec.choices and value not in spec.choices:
        raise UserError(f"{spec.flag} must be one of {', '.join(spec.choices)}, not {value!r}.")
    if spec.minimum is not None and checked < spec.minimum:
        raise UserError(f"{spec.flag} must be at least {spec.minimum}, not {value}.")
    if spec.maximum is not None and checked > spec.maximum:
        raise UserError(f"{spec.flag} must be at most {spec.maximum}, not {value}.")
    return value


class _GroupedOption(click.Option):
    def __init__(self, *args: Any, group: Group, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


def grouped(parameters: Iterable[click.Parameter]) -> dict[Group, list[click.Option]]:
    """A command's visible options by heading. Under each, files and folders come first and switches last."""
    groups: dict[Group, list[click.Option]] = {group: [] for group in Group}
    for parameter in parameters:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            groups[parameter.group if isinstance(parameter, _GroupedOption) else Group.OTHER].append(
                parameter
            )
    return {
        group: sorted(options, key=lambda option: (option.is_flag, option.metavar not in ("DIR", "FILE")))
        for group, options in groups.items()
        if options
    }


class GroupedCommand(click.Command):
    """A command whose `--help` lists its options under their headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = grouped(self.get_params(ctx))
        for group, options in groups.items():
            with formatter.section(group.value if len(groups) > 1 else "Options"):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))])


class GroupedCommands(Commands, GroupedCommand):
    """`prep` and `train` themselves: grouped `--help`, for their subcommands too."""

    command_class = GroupedCommand


def click_options(settings_class: type, only: Iterable[str] | None = None) -> Callable[[Command], Command]:
    """Give a click command a flag for each option of `settings_class`, or for the named ones."""
    wanted = None if only is None else set(only)

    def decorate(command: Command) -> Command:
        for spec in reversed(options_of(settings_class)):
            if wanted is None or spec.name in wanted:
                command = _click_option(spec)(command)
        return command

    return decorate


def _click_option(spec: Option) -> Callable[[Command], Command]:
    shared: dict[str, Any] = {"cls": _GroupedOption, "group": spec.group, "help": spec.help}
    if spec.kind is bool:
        flags = f"{spec.flag}/--no-{spec.flag[2:]}"  # both, to override a file or a resumed run either way
        return click.option(flags, spec.name, is_flag=True, default=spec.default, **shared)
    kind = click.Choice(spec.choices) if spec.choices else click.Path() if spec.kind is Path else spec.kind
    return click.option(
        spec.flag,
        spec.name,
        type=kind,
        multiple=spec.repeated,
        default=spec.default,
        show_default=spec.default not in (None, ()),
        metavar=spec.metavar,
        **shared,
    )


def typed_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a click command's values that the user typed, which therefore override a file's."""
    context = click.get_current_context()
    source = click.core.ParameterSource.COMMANDLINE
    return {name: value for name, value in values.items() if context.get_parameter_source(name) is source}


def refuse_unknown_keys(keys: Iterable[str], known: Iterable[str], where: str) -> None:
    known = sorted(known)
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"The keys are: {', '.join(known)}."
            raise UserError(f"{where}: unknown key `{key}`. {remedy}")


def table_values(settings_class: type, table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Check a TOML table's keys against the options. `seq-len` and `seq_len` are the same key."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    refuse_unknown_keys(values, (spec.name for spec in options_of(settings_class)), where)
    return values


def plain_values(settings: Any) -> dict[str, Any]:
    """The options' values, as JSON can hold them."""

    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value

    return {spec.name: plain(getattr(settings, spec.name)) for spec in options_of(type(settings))}
