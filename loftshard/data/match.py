"""Whether an answer matches its reference.

A text that marks its final answer, with `\\boxed{}` or GSM8K's `####`, is mathematics, and math-verify compares it.
Any other must be the reference itself, but for spacing.

math-verify runs in a process of its own, with limits on time and memory. An answer such as `9^{9^{9^9}}` keeps
SymPy in C code for ever, where no timeout of Python's reaches it.
"""

import atexit
import cmath
import functools
import json
import logging
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from loftshard.base.errors import UserError
from loftshard.data.answers import Answer

_SECONDS = 5.0  # of CPU time for one answer, which a busy machine does not stretch
_MEMORY_BYTES = 1 << 30
# On the last line it may mark any text. Elsewhere only a number, or it would be a heading.
_GSM8K_MARK = re.compile(
    r"(?<!#)#### *(?:([-$]*\d[\d,./]*?)((?: +[A-Za-z]{2,})*)\.? *$|([^#\s].*?)\.?\Z)", re.MULTILINE
)
_BOLD = re.compile(r"(?<!\w)\*\*(\S.*?)\*\*")
_FLOAT = re.compile(r"-?\d(\.\d+)?e[-+]?\d+")  # math-verify would take a small e for Euler's number.
_DATE_OR_TIME = re.compile(r"\d+([-/.:])\d+\1\d+|\d+:\d\d")
# What math-verify takes for a unit, or passes over, though it multiplies: the ends of 7t, 2\pi r h and 7\text{i}.
_FACTOR = re.compile(r"(?:(?<!\d) )?(?:[^\W\d_]\b|\\(?!text|math|mbox)[a-z]+)|\s*\\text{[ei]}")
_SMALL = 1e-3  # math-verify rounds to six decimals, which makes all tiny numbers equal.
_BOXED = "\\boxed"
_lock = threading.Lock()


def is_match(answer: Answer, reference: str) -> bool:
    """`reference` has no reasoning. An answer that was cut short, or that is too hard to compare, is no match."""
    if not (answer.finished and answer.text.strip()):
        return False
    if answer.text.split() == reference.split():
        return True
    if not any(_BOXED in _boxed(text) for text in (answer.text, reference)):
        return False
    if _BOXED not in (expected := _boxed(reference).strip()):  # Then it is the final answer itself.
        expected = f"{_BOXED}{{{expected.upper() if _FLOAT.fullmatch(expected) else expected}}}"
    with _lock:
        process = _verifier()
        assert process.stdin and process.stdout
        try:
            print(json.dumps([_SECONDS, expected, _boxed(answer.text)]), file=process.stdin, flush=True)
            if verdict := process.stdout.readline():
                return json.loads(verdict)
        except BaseException:  # Its late verdict would be taken for the next answer's.
            _end(process)
            raise
        _end(process)
        return False


def _boxed(text: str) -> str:
    """With its mark in the form that math-verify knows. A unit may follow GSM8K's number."""
    text = _BOLD.sub(r"\1", text).replace("\\fbox", _BOXED).strip()
    marks = list(_GSM8K_MARK.finditer(text))
    if not marks or _BOXED in text[marks[-1].start() :]:
        return text
    number, unit, other = marks[-1].groups()
    return f"{_BOXED}{{{other or number}" + (f"\\text{{{unit}}}}}" if unit else "}")


@functools.cache
def _verifier() -> subprocess.Popen[str]:
    command = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as match; match._serve()"
    pipe = subprocess.PIPE
    # In its own session, Ctrl-C does not reach it. It ends with its input.
    process = subprocess.Popen(
        [sys.executable, "-c", command], stdin=pipe, stdout=pipe, text=True, start_new_session=True
    )
    atexit.register(_end, process)
    if not (process.stdout and process.stdout.readline()):
        raise UserError("math-verify does not load, as shown above. Run `pip install math-verify`.")
    return process


def _end(process: subprocess.Popen[str]) -> None:
    _verifier.cache_clear()
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    """Print a verdict for each line of stdin, after one line that says that the library has loaded."""
    verdicts, sys.stdout = sys.stdout, sys.stderr
    logging.disable()  # It warns that its own timeouts are off.
    print(json.dumps(_verify(r"\boxed{1/2}", r"\boxed{0.5}")), file=verdicts, flush=True)
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for seconds, reference, answer in map(json.loads, sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        print(json.dumps(_verify(reference, answer)), file=verdicts, flush=True)


class _Final(NamedTuple):
    parsed: list[Any]  # math-verify's: the expression if it could be read, and its text
    unit: str = ""

    @property
    def text(self) -> str:
        return "".join(str(self.parsed[-1]).casefold().split()) if self.parsed else ""


def _verify(reference: str, answer: str) -> bool:
    from math_verify import verify

    expected, given = _final(reference), _final(answer)
    if expected.unit and given.unit and expected.unit != given.unit:
        return False
    # As products of letters, `no` would equal `on`. As differences, two dates may be equal.
    if (expected.text.isalpha() and given.text.isalpha()) or _DATE_OR_TIME.fullmatch(expected.text):
        return expected.text == given.text
    if not verify(expected.parsed, given.parsed, timeout_seconds=None):
        return False
    try:
        first, second = complex(expected.parsed[0]), complex(given.parsed[0])
    except (TypeError, ValueError, ArithmeticError):
        return True
    return not max(abs(first), abs(second)) < _SMALL or cmath.isclose(first, second, rel_tol=_SMALL)


def _final(text: str) -> _Final:
    """A box comes before all else. If it cannot be read, no other number is taken in its place."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    def parsed(units: bool) -> list[Any]:
        latex = LatexExtractionConfig(boxed_match_priority=0)
        latex = replace(latex, normalization_config=replace(latex.normalization_config, units=units))
        targets = [latex] if _BOXED + "{" in text else [latex, ExprExtractionConfig()]
        return parse(text, targets, extraction_mode="first_match", parsing_timeout=0)

    if not ((bare := parsed(units=True)) and (whole := parsed(units=False))):
        return _Final([])
    value, with_unit = str(bare[-1]), str(whole[-1])
    if with_unit == value:
        found = text.rfind(value) if _BOXED not in text else -1
        return _Final([] if found >= 0 and _FACTOR.match(text, found + len(value)) else bare)
    if not with_unit.startswith(value):
        return _Final(bare)
    if _FACTOR.match(with_unit, len(value)):
        return _Final(whole)
    return _Final(bare, re.sub(r"\\[a-z]+|\W|s\b", "", with_unit[len(value) :].casefold()))
