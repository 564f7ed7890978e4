"""Commands that start from the fork server, which spares each of their ranks ten seconds of imports.

All else is real: the processes, their pipes, signals and exit statuses, and the code from `__main__` on.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path

import psutil

from tests.support import ranks  # noqa: F401  It sets the fork server's imports.
from tests.support.commands import SCRIPTS

_FORK_SERVER = multiprocessing.get_context("forkserver")


class Forked(psutil.Process):
    """As much of `psutil.Popen` as the tests use."""

    def __init__(self, process, folder):
        super().__init__(process.pid)
        self._process, self._folder = process, folder

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"still running after {timeout} s"
        return tuple((self._folder / name).read_text() for name in ("stdout", "stderr"))


@contextmanager
def forked(program, *arguments, cwd, variables=None):
    """Like `commands.started`, in a session of its own, with `variables` added to the environment."""
    command = [str(SCRIPTS / program), *map(str, arguments)]
    variables = {"LOFTSHARD_CACHE": os.environ["LOFTSHARD_CACHE"], **(variables or {})}
    with tempfile.TemporaryDirectory() as name:
        process = _FORK_SERVER.Process(target=_start, args=(command, cwd, variables, Path(name)), daemon=True)
        process.start()
        running = Forked(process, Path(name))
        try:
            yield running
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _start(command, cwd, variables, folder):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under `nohup`
    os.chdir(cwd)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    subprocess.Popen = _PopenWithoutExec
    _become(command, variables)


class _PopenWithoutExec(subprocess.Popen):
    """A child that would run Python runs its program in the interpreter that it inherits."""

    def __init__(self, command, **details):
        def instead_of_exec():
            # As exec would, which is what Popen waits for. multiprocessing still uses its tracker's pipe, and
            # would close whatever had taken that number.
            tracker = resource_tracker.getfd()
            os.closerange(3, tracker)
            os.closerange(tracker + 1, 4096)
            _become(command, details.get("env") or {})

        super().__init__(command, **details, preexec_fn=instead_of_exec if _is_python(command[0]) else None)


def _is_python(program):
    return Path(program).name.startswith("python")


def _become(command, variables):
    os.environ.update(variables)
    words = command[_is_python(command[0]) :]
    while words[0] in ("-u", "-P"):
        del words[0]
    status = 0
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            sys.modules.pop(words[1], None)
            runpy.run_module(words[1], run_name="__main__")
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
