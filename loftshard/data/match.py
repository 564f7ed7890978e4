"""Whether an answer matches its reference.

A text that marks its final answer, with `\\boxed{}` or GSM8K's `####`, is mathematics, and math-verify compares it.
Any other must be the reference itself, but for spacing.

math-verify runs in a process of its own, with limits on time and memory. An answer such as `9^{9^{9^9}}` keeps
SymPy in C code for ever, where no timeout of Python's reaches it.
"""

import atexit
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

from loftshard.base.errors import UserError
from loftshard.data.answers import Answer

_SECONDS = 5.0  # of CPU time for one answer, which a busy machine does not stretch
_MEMORY_BYTES = 1 << 30
_GSM8K_MARK = re.compile(r"(?<!#)#### *([^#\s].*?)(?:(?<=\d)(?: +[A-Za-z]{2,})+)?\.?\Z")
_BOXED = "\\boxed"
_lock = threading.Lock()


def is_match(answer: Answer, reference: str) -> bool:
    """`reference` has no reasoning. An answer that was cut short, or that is too hard to compare, is no match."""
    if not answer.finished:
        return False
    if answer.text.split() == reference.split():
        return True
    if not any(_BOXED in _boxed(text) for text in (answer.text, reference)):
        return False
    # A reference that marks nothing is the final answer itself.
    expected = _boxed(reference) if _BOXED in _boxed(reference) else f"{_BOXED}{{{reference.strip()}}}"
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
    """GSM8K's mark, in the form that math-verify knows. A unit may follow the number."""
    marked = _GSM8K_MARK.search(text.strip())
    return f"{_BOXED}{{{marked[1]}}}" if marked else text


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


def _verify(reference: str, answer: str) -> bool:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    # A box comes before all else. If it cannot be read, no other number is taken in its place.
    targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    expected, given = (
        parse(text, targets, extraction_mode="first_match", parsing_timeout=0) for text in (reference, answer)
    )
    words = ["".join(str(each[-1]).casefold().split()) for each in (expected, given) if each]
    if len(words) == 2 and all(map(str.isalpha, words)):  # As products of letters, `no` would equal `on`.
        return words[0] == words[1]
    return verify(expected, given, timeout_seconds=None)
