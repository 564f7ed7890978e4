import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's cache of tokens."""
    os.environ["LOFTSHARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
