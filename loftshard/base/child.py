"""One of our modules as a child process, which never outlives its parent."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from loftshard.base.notebook import RELAY_VARIABLE, in_notebook, relay


@contextmanager
def child_process(
    module: str, *arguments: str, environment: Mapping[str, str], log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """All that it prints goes to `log`, or else to our stderr. The module calls `end_with_parent`."""
    variables, relayed = dict(environment), log is None and in_notebook()
    checkout = Path(__file__).resolve().parents[2]
    if checkout == Path.cwd():  # It may not be installed, and -P would hide it.
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), variables.get("PYTHONPATH")]))
    if relayed:
        variables[RELAY_VARIABLE] = "1"
    # -P keeps a user's own train.py, in the working directory, from shadowing our package.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if relayed else log or sys.__stderr__,
        stderr=subprocess.STDOUT,
    ) as process:
        reader = threading.Thread(target=relay, args=(process.stdout,), daemon=True)
        if relayed:
            reader.start()
        try:
            yield process
        finally:
            process.kill()
            if relayed:
                reader.join(timeout=5)


def end_with_parent() -> None:
    """Our stdin closes when the parent dies."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
