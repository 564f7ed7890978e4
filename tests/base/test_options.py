"""Settings that are composed of parts, behind flat flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click
import pytest
from click.testing import CliRunner

from loftshard.base.errors import UserError
from loftshard.base.options import (
    Settings,
    choice,
    click_options,
    from_values,
    option,
    part,
    plain_values,
    typed_values,
    user_path,
    with_values,
)


@dataclass(frozen=True)
class Files(Settings):
    folder: Path = option(Path("here"), "")
    seed: int = option(0, "")
    hidden: bool = option(False, "")


@dataclass(frozen=True)
class Greedy(Settings):
    pass


@dataclass(frozen=True)
class Beam(Settings):
    width: int = option(4, "", minimum=2)


@dataclass(frozen=True)
class Whole(Settings):
    files: Files = part(Files, only=("folder", "seed"))
    search: Settings = choice({"greedy": Greedy, "beam": Beam}, "")
    seed: int = option(0, "")
    layers: int | Literal["auto", "all"] | None = option(None, "")


@click.command()
@click_options(Whole)
def command(**values):
    return from_values(Whole, typed_values(values))


def parse(flags):
    return CliRunner().invoke(command, flags, standalone_mode=False, catch_exceptions=False).return_value


def test_each_flag_reaches_every_part_that_declares_it_as_its_type():
    assert parse("") == Whole(Files(Path("here"), 0), Greedy(), 0, None)
    found = parse("--folder there --seed 7 --search beam --width 3 --layers 12")
    assert found == Whole(Files(Path("there"), 7), Beam(3), 7, 12)
    assert [each.name for each in command.params] == ["folder", "seed", "search", "width", "layers"]


def test_plain_values_give_the_same_settings_back():
    plain = {"folder": "here", "seed": 0, "search": "greedy", "width": None, "layers": "0"}
    assert plain_values(parse("--layers 0")) == plain
    beam = parse("--search beam --layers all")
    assert from_values(Whole, plain_values(beam)) == beam
    assert with_values(beam, width=9, layers=2) == Whole(search=Beam(9), layers=2)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"width": 3}, "--width belongs to --search beam"),
        ({"search": "beam", "width": 1}, "at least 2"),
        ({"search": "best"}, "one of greedy, beam"),
        *(({"layers": each}, "a number, auto or all") for each in ("none", -1, 1.5, True, "", "9" * 5000)),
    ],
)
def test_a_wrong_value_in_any_part_is_named(values, cause):
    with pytest.raises(UserError, match=cause):
        from_values(Whole, values)


def test_a_path_with_a_zero_byte_is_refused():
    with pytest.raises(UserError, match="has a zero byte"):
        user_path("a\0")
