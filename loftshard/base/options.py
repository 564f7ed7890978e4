"""Declare an option once, as a dataclass field; the command line, TOML files and docs read it from there.

A command's settings are composed of parts, each a small `Settings` class. The flags stay flat: `from_values` hands
each value to the part that declares it, and `plain_values` collects them again.
"""

import dataclasses
import difflib
import enum
import functools
import math
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from loftshard.base.console import Commands
from loftshard.base.errors import UserError

AnySettings = TypeVar("AnySettings", bound="Settings")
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
    GRPO = "Reinforcement learning (with --objective grpo)"
    TRAINABLE = "Trainable parameters"
    PERFORMANCE = "Memory and speed"
    EVALUATION = "Evaluation"
    GENERATION = "Generation"
    OUTPUT = "Output"
    DATA_FORMAT = "Data format"
    OTHER = "Other options"


class Size(int):
    """A number of bytes. 1 GB is 1000³ of them; 1 GiB, 1 G and a bare 1 are 1024³."""

    @classmethod
    def parse(cls, text: str) -> "Size":
        """0 for text that is not a size."""
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])(I?B)?)?", text.strip().upper())
        if not match or (not match[2] and float(match[1]) >= 10_000):  # That was meant as bytes.
            return cls(0)
        return cls(
            float(match[1]) * (1000 if match[3] == "B" else 1024) ** ("KMGT".index(match[2] or "G") + 1)
        )


@dataclasses.dataclass(frozen=True)
class Option:
    """One option. The field `seq_len` is the flag `--seq-len` and the TOML key `seq_len`."""

    help: str
    group: Group = Group.OTHER  # its heading in `--help`
    choices: tuple[str, ...] | None = None
    minimum: float | None = None
    maximum: float | None = None
    metavar: str | None = None
    alias: str | None = None  # another name, with the same meaning in every command
    otherwise: str = ""  # what to tell a user who wants something that is not among the choices
    fixed: bool = False  # A run cannot resume with another value.
    fitted: bool = False  # The command replaces the default with one that suits the job, as the help says.
    # The rest comes from the field.
    name: str = ""
    default: Any = None
    kind: type = str
    words: tuple[str, ...] = ()  # that it takes in place of a count
    repeated: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    def checked(self, value: Any) -> Any:
        """A value from a flag, a file or a program, as the field's type."""
        if value is None and self.default is None:
            return None
        if not self.repeated:
            return self._checked_item(value)
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(map(self._checked_item, items))

    def plain(self, value: Any) -> Any:
        """A value as JSON holds it."""
        value = self.checked(value)
        if value is not None and (self.words or self.kind is Path):
            return str(value)
        return list(value) if self.repeated else value

    def _checked_item(self, value: Any) -> Any:
        if type(value) is int and abs(value) > _LARGEST_INT:  # Arithmetic would overflow a float or a tensor.
            raise UserError(f"{self.flag} is out of range: it has more than 18 digits. Check it.")
        if self.words:
            return self._count_or_word(str(value))
        if self.kind is Size:
            if not (size := value if isinstance(value, Size) else Size.parse(str(value))):
                raise UserError(f"{self.flag} must be a size such as 24GiB or 5GB, not {value!r}.")
            return size
        convertible = {float: int, Path: str, str: Path}.get(self.kind)
        if convertible and isinstance(value, convertible) and not isinstance(value, bool):
            value = self.kind(value)
        if not isinstance(value, self.kind) or (isinstance(value, bool) and self.kind is not bool):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(self.kind, "text")
            raise UserError(f"{self.flag} must be {wanted}, not {value!r}.")
        return user_path(str(value)) if self.kind is Path else self._in_range(value)

    def _count_or_word(self, text: str) -> int | str:
        if text.isdecimal() and len(text) < 10:
            return int(text)
        if text not in self.words:
            *others, last = ("a number", *self.words)
            raise UserError(f"{self.flag} must be {', '.join(others)} or {last}, not {text!r}.")
        return text

    def _in_range(self, value: Any) -> Any:
        if self.kind is float and not math.isfinite(value):
            raise UserError(f"{self.flag} must be a finite number, not {value}.")
        if self.choices and value not in self.choices:
            raise UserError(
                f"{self.flag} must be one of {', '.join(self.choices)}, not {value!r}. {self.otherwise}".strip()
            )
        if self.minimum is not None and value < self.minimum:
            raise UserError(f"{self.flag} must be at least {self.minimum}, not {value}.")
        if self.maximum is not None and value > self.maximum:
            raise UserError(f"{self.flag} must be at most {self.maximum}, not {value}.")
        return value


@dataclasses.dataclass(frozen=True)
class Settings:
    """A frozen dataclass of `option`, `part` and `choice` fields. Making one checks and converts its options."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata.keys() == {"option"}:
                (spec,) = _field_options(field)
                object.__setattr__(self, field.name, spec.checked(getattr(self, field.name)))


def option(default: Any, help: str, **details: Any) -> Any:
    """A field that is an option. `details` are those of `Option`.

    The field's type is bool, int, float, str, Path or Size; `int | Literal[...]` for a count or a word; any of those
    or None; or `tuple[str, ...]` for a flag that may be repeated.
    """
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def part(settings_class: type[Settings], only: Iterable[str] | None = None) -> Any:
    """A field that holds other settings. Their options, or the named ones, are flags of the command too."""
    return dataclasses.field(default_factory=settings_class, metadata={"part": settings_class, "only": only})


def choice(table: Mapping[str, type[Settings]], help: str, **details: Any) -> Any:
    """An option that names one of several parts, by default the first. The field holds that part."""
    spec = Option(help, choices=tuple(table), default=next(iter(table)), **details)
    return dataclasses.field(default_factory=table[spec.default], metadata={"option": spec, "table": table})


def trust_remote_code_option() -> Any:
    return option(
        False,
        "Allow the custom modeling and tokenizer code that comes with the model to run.",
        group=Group.MODEL,
    )


def options_of(settings_class: type) -> list[Option]:
    """Its own and those of its parts. Parts that declare the same name share one flag, as the last declares it."""
    fields = dataclasses.fields(settings_class)
    return list({spec.name: spec for field in fields for spec in _field_options(field)}.values())


@functools.cache
def _field_options(field: dataclasses.Field[Any]) -> list[Option]:
    declared = field.metadata
    if "part" in declared:
        return [s for s in options_of(declared["part"]) if not declared["only"] or s.name in declared["only"]]
    if "table" in declared:
        theirs = (spec for each in declared["table"].values() for spec in options_of(each))
        return [dataclasses.replace(declared["option"], name=field.name), *theirs]
    if "option" not in declared:
        return []
    kind, *others = typing.get_args(field.type) or (field.type,)
    words = tuple(word for other in others for word in typing.get_args(other))  # those of a `Literal`
    found = {"kind": kind, "words": words, "repeated": typing.get_origin(field.type) is tuple}
    return [dataclasses.replace(declared["option"], name=field.name, default=field.default, **found)]


def from_values(settings_class: type[AnySettings], values: Mapping[str, Any]) -> AnySettings:
    """Settings and their parts, from flat values. None means the default, and other names are ignored."""
    arguments: dict[str, Any] = {}
    for field in dataclasses.fields(settings_class):
        specs = _field_options(field)
        own = {spec.name: values[spec.name] for spec in specs if values.get(spec.name) is not None}
        if "part" in field.metadata:
            own = {field.name: from_values(field.metadata["part"], own)}
        elif "table" in field.metadata:
            others = (each for each in dataclasses.fields(settings_class) if each is not field)
            shared = {spec.name for each in others for spec in _field_options(each)}
            own = {field.name: _chosen(specs[0], field.metadata["table"], own, shared)}
        arguments |= own
    return settings_class(**arguments)


def _chosen(
    selector: Option, table: Mapping[str, type[Settings]], values: Mapping[str, Any], shared: set[str]
) -> Settings:
    """`shared` are the options that other parts take too."""
    chosen = table[selector.checked(values.get(selector.name, selector.default))]
    taken = shared | {spec.name for spec in options_of(chosen)}
    for name, other in table.items():
        for spec in options_of(other):
            if spec.name in values.keys() - taken:
                raise UserError(
                    f"{spec.flag} belongs to {selector.flag} {name}. Add that, or leave {spec.flag} out."
                )
    return from_values(chosen, values)


def plain_values(settings: Settings) -> dict[str, Any]:
    """The flat values, as JSON can hold them. The options of a part that was not chosen are None."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value, specs = getattr(settings, field.name), _field_options(field)
        own = plain_values(value) if isinstance(value, Settings) else {s.name: s.plain(value) for s in specs}
        if table := field.metadata.get("table"):
            own[field.name] = next(name for name, each in table.items() if each is type(value))
        values |= {spec.name: own.get(spec.name) for spec in specs}
    return values


def with_values(settings: AnySettings, **values: Any) -> AnySettings:
    """Like `dataclasses.replace`, for options in any part."""
    return from_values(type(settings), plain_values(settings) | values)


def user_path(path: str | os.PathLike[str]) -> Path:
    """No shell has expanded a `~` that comes from a settings file, from make or from a program."""
    if "\0" in os.fspath(path):
        raise UserError(f"The path {os.fspath(path)!r} has a zero byte. Remove it.")
    return Path(os.path.expanduser(path))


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

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if Path(args[0]).suffix.lower() in (".toml", ".yaml", ".yml"):
            ctx.fail(f"{args[0]} is not a command. A job's TOML file runs with `train --config FILE`.")
        return super().resolve_command(ctx, args)


def click_options(settings_class: type, only: Iterable[str] | None = None) -> Callable[[Command], Command]:
    """Give a click command a flag for each option of `settings_class`, or for the named ones."""
    wanted = None if only is None else set(only)

    def decorate(command: Command) -> Command:
        for spec in reversed(options_of(settings_class)):
            if wanted is None or spec.name in wanted:
                command = _click_option(spec)(command)
        return command

    return decorate


class _Choice(click.Choice):
    def __init__(self, choices: tuple[str, ...], otherwise: str) -> None:
        super().__init__(choices)
        self._otherwise = otherwise

    def fail(self, message: str, *arguments: Any, **details: Any) -> NoReturn:
        super().fail(f"{message} {self._otherwise}".strip(), *arguments, **details)


def _click_option(spec: Option) -> Callable[[Command], Command]:
    shared: dict[str, Any] = {"cls": _GroupedOption, "group": spec.group, "help": spec.help}
    if spec.kind is bool:
        flags = f"{spec.flag}/--no-{spec.flag[2:]}"  # both, to override a file or a resumed run either way
        return click.option(flags, spec.name, is_flag=True, default=spec.default, **shared)
    kind: Any = str if spec.words or spec.kind is Size else click.Path() if spec.kind is Path else spec.kind
    return click.option(
        spec.flag,
        *([f"--{spec.alias.replace('_', '-')}"] if spec.alias else []),
        spec.name,
        type=_Choice(spec.choices, spec.otherwise) if spec.choices else kind,
        multiple=spec.repeated,
        default=spec.default,
        show_default=spec.default not in (None, ()) and not spec.fitted,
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
    specs = options_of(settings_class)
    names = {key: spec.name for spec in specs for key in (spec.name.rstrip("_"), spec.alias) if key}
    keys = (key.replace("-", "_") for key in table)
    values = {names.get(key, key): value for key, value in zip(keys, table.values(), strict=True)}
    refuse_unknown_keys(values, (spec.name for spec in specs), where)
    return values
