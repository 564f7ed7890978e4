"""`--help` lists every option once, under the heading that it was declared with."""

import re

import pytest
from click.testing import CliRunner

from loftshard.base.options import Group, options_of
from prep.cli import main as prep
from train.cli import main as train
from train.settings import TrainSettings


def sections(program, *command):
    """Heading -> the first word of each entry, read from the printed help."""
    result = CliRunner().invoke(program, [*command, "--help"])
    assert result.exit_code == 0, result.output
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", result.output, re.MULTILINE)
    return {heading: re.findall(r"^  ([\w-]+)", body, re.MULTILINE) for heading, body in found}


def test_train_help_is_grouped_by_subject():
    shown = sections(train)
    assert next(iter(shown)) == "Model"
    assert {"--recompute", "--offload", "--micro-batch-size"} <= set(shown["Memory and speed"])
    assert {"--lr", "--schedule"} <= set(shown["Optimizer"])
    assert {"data", "eval", "export", "generate"} <= set(shown["Commands"])
    assert not [spec.flag for spec in options_of(TrainSettings) if spec.group is Group.OTHER]


@pytest.mark.parametrize(
    ("program", "command"),
    [(train, ()), *((program, (name,)) for program in (prep, train) for name in program.commands)],
)
def test_help_lists_every_option_once(program, command):
    parameters = (program.commands[command[0]] if command else program).params
    flags = [p.opts[0] for p in parameters if p.param_type_name == "option" and not p.hidden]
    shown = [word for words in sections(program, *command).values() for word in words if word[:2] == "--"]
    assert sorted(shown) == sorted(flags)
