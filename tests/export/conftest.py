import functools

import pytest

from loftshard.format.reader import ModelFolder
from tests.support.trained import move_randomly, record_solved, train_randomly


@pytest.fixture
def train(tmp_path):
    """A run of the test's own, which it may change."""
    return functools.partial(train_randomly, tmp_path / "trained")


@pytest.fixture
def train_prepared(tmp_path):
    """A run on a folder that the test prepared. `tmp_path/source` stands for its source."""
    return lambda prepared, also=(): move_randomly(tmp_path, ModelFolder(prepared), also)


@pytest.fixture
def solved(monkeypatch):
    return record_solved(monkeypatch)


@pytest.fixture(scope="session")
def family_run(tmp_path_factory):
    """One shared run for each family. Alpha is no multiple of the rank."""
    return functools.cache(lambda family: train_randomly(tmp_path_factory.mktemp(family), family, alpha=5.5))
