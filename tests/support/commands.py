"""The installed commands, as processes."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SCRIPTS = Path(sys.executable).parent


@contextmanager
def started(program, *arguments, **details):
    """A running command. It and all that it started are gone when the block ends."""
    command = [str(SCRIPTS / program), *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **details)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.communicate()


def run(program, *arguments, **details):
    """Run a command that must succeed. Returns its stdout and stderr."""
    with started(program, *arguments, **details) as process:
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output, errors


def wait_for_steps(process, run_folder, count):
    metrics = run_folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") >= count):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
