import json

import pytest

from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.cache import tokenize
from tests.support.models import tiny_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOFTSHARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """The folder of a tokenizer with one token for each byte, no BOS, and pad = EOS."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="data.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(tmp_path / name)

    return write


@pytest.fixture
def tokenized(jsonl, byte_tokenizer):
    return lambda records, **options: tokenize(jsonl(records), byte_tokenizer, DataSettings(**options))
