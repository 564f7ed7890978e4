"""llama.cpp itself, as the reader of what is exported."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from tests.support.commands import free_port

SERVER = Path(sys.prefix) / "llama.cpp" / "bin" / "llama-server"  # where the Makefile installs it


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


@pytest.fixture(scope="session")
def llama_cpp():
    """`with llama_cpp(export_folder) as server`."""
    if not SERVER.is_file():
        reason = f"llama.cpp is not at {SERVER}: `make test` installs it where micromamba or conda is present"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)

    @contextmanager
    def serving(folder):
        (model,) = folder.glob("*.gguf")
        port, log = free_port(), folder.with_suffix(".log")
        flags = f"--host 127.0.0.1 --port {port} --ctx-size 256 --parallel 1 --threads 1 --threads-http 1"
        flags += " --no-warmup --fit off --cache-ram 0 --jinja --offline"
        with log.open("w") as output:
            process = subprocess.Popen(
                [SERVER, "--model", model, *flags.split()], stdout=output, stderr=output
            )
        try:
            server = Server(port)
            while True:
                assert process.poll() is None, log.read_text(errors="replace")[-3000:]
                with suppress(OSError):
                    server.ask("/health")
                    break
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            process.wait()

    return serving
