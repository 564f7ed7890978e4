"""Progress, in a log and on a terminal."""

import io
import sys

import pytest

from loftshard.base import console
from loftshard.base.console import Progress, note
from loftshard.base.errors import UserError, explain_os_errors


@pytest.fixture
def wait(monkeypatch):
    """A function that moves the clock on."""
    waits = []
    monkeypatch.setattr(console, "monotonic", lambda: sum(waits))
    return waits.append


def test_a_log_gets_a_line_now_and_then_with_count_rate_and_time_left(wait, capsys):
    with Progress("Training", 20, "step", initial=13, leave=True) as progress:
        wait(100)
        progress.restart_clock()
        for _ in range(7):
            wait(4)
            progress.update(detail="loss 2.5")
    assert capsys.readouterr() == (
        "",
        "Training: 14/20 steps (70%), 4.0 s/step, 00:04 elapsed, 00:24 left, loss 2.5\n"
        "Training: 18/20 steps (90%), 4.0 s/step, 00:20 elapsed, 00:08 left, loss 2.5\n"
        "Training: 20/20 steps (100%), 4.0 s/step, 00:28 elapsed, 00:00 left, loss 2.5\n",
    )


@pytest.mark.parametrize(
    ("total", "unit", "amount", "line"),
    [
        (2**32, "B", 2**30, "1.0 GiB/4.0 GiB (25%), 51.2 MiB/s, 00:20 elapsed, 01:00 left"),
        (None, "record", 50_000, "50,000 records, 2,500.0 records/s, 00:20 elapsed"),
        (3, "file", 0, "0/3 files (0%), 0.0 files/s, 00:20 elapsed"),
    ],
)
def test_bytes_an_unknown_total_and_no_advance_read_well(wait, capsys, total, unit, amount, line):
    with Progress("Work", total, unit) as progress:
        wait(20)
        progress.update(amount)
    assert capsys.readouterr().err == f"Work: {line}\n"


def test_quick_work_and_other_ranks_write_nothing(wait, capsys):
    with Progress("Quick", 3, "file") as progress:
        assert list(progress.track("abc")) == ["a", "b", "c"]
    assert progress.count == 3
    with Progress("Rank 1", 1, "step", leave=True, shown=False) as progress:
        wait(60)
        progress.restart_clock()
        progress.update()
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_one_bar_and_no_lines(wait, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Progress("Quantizing", 2, "layer", leave=True) as progress:
        for _ in progress.track(range(2)):
            wait(60)
    assert terminal.getvalue().count("\n") == 1
    assert terminal.getvalue().rpartition("\r")[2].startswith("Quantizing: 100%|")


def test_a_note_spells_out_what_a_terminal_would_act_on(capsys):
    note("a\x1b[2J\r\x9b\u202e\té\nb")
    assert capsys.readouterr().err == "a\\x1b[2J\\x0d\\x9b\\u202e\té\nb\n"


def test_a_full_disk_under_a_rust_library_is_explained():
    from tokenizers import Tokenizer, models

    with pytest.raises(UserError, match=r"No space left on device\. Free some"), explain_os_errors():
        Tokenizer(models.BPE()).save("/dev/full")
