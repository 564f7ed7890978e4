"""llama.cpp and Ollama themselves, as the readers of what is exported."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from tests.support.commands import free_port


def installed(package, program):
    """Where the Makefile puts it."""
    path = Path(sys.prefix) / package / "bin" / program
    if not path.is_file():
        reason = f"{package} is not at {path}: `make test` installs it where micromamba or conda is present"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
    return path


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, **body):
        with self._opener.open(self.url + path, json.dumps(body).encode() if body else None, 60) as reply:
            return json.load(reply)

    def tokenize(self, text):
        return self.ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def logits(self, ids, lengths, vocab_size):
        """After each of those prefixes of `ids`, with their mean taken off."""
        logits = torch.full((len(lengths), vocab_size), torch.nan)
        for row, length in zip(logits, lengths, strict=True):
            # A byte that is no whole character would be held back, so the grammar picks the token.
            settings = {
                "n_predict": 1,
                "n_probs": vocab_size,
                "cache_prompt": False,
                "grammar": 'root ::= "a"',
            }
            (step,) = self.ask("/completion", prompt=ids[:length], **settings)["completion_probabilities"]
            for token in step["top_logprobs"]:
                row[token["id"]] = token["logprob"]
        return logits - logits.mean(-1, keepdim=True)


@contextmanager
def running(command, port, health, log, environment=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        server = Server(port)
        while True:
            assert process.poll() is None, log.read_text(errors="replace")[-3000:]
            with suppress(OSError):
                server.ask(health)
                break
            time.sleep(0.02)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Ollama starts a process for each model.
        process.wait()


@pytest.fixture(scope="session")
def llama_cpp():
    """`with llama_cpp(export_folder, *more_flags) as server`."""
    program = installed("llama.cpp", "llama-server")

    def serving(folder, *more):
        (model,), port = folder.glob("*.gguf"), free_port()
        flags = f"--host 127.0.0.1 --port {port} --ctx-size 512 --parallel 1 --threads 1 --threads-http 1"
        flags += " --no-warmup --fit off --cache-ram 0 --jinja --offline"
        command = [program, "--model", model, *flags.split(), *more]
        return running(command, port, "/health", folder.with_suffix(".log"))

    return serving


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """`ollama(export_folder)` imports it by its Modelfile, and gives a function that asks the server about it."""
    program, home, port = installed("ollama", "ollama"), tmp_path_factory.mktemp("ollama"), free_port()
    environment = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment |= {"OLLAMA_CONTEXT_LENGTH": "512", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with running([program, "serve"], port, "/api/version", home / "log", environment) as server:

        def create(folder):
            command = [program, "create", "tuned", "--file", folder / "Modelfile"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return functools.partial(server.ask, model="tuned", stream=False)

        yield create
