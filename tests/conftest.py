import gc
import os

import pytest

# Each file stays on one worker. These start first, so that both workers end on short ones.
LONGEST_FIRST = (
    "tests/test_install.py",
    "tests/kernels/test_compile.py",
    "tests/distributed/",
    "tests/prep/",
    "tests/model/",
    "tests/export/",
    "tests/gpu/ranks/test_nccl.py",
    "tests/gpu/ranks/",
    "tests/gpu/test_use_on_gpu.py",
    "tests/gpu/test_hybrid.py",
    "tests/gpu/test_compiled.py",
    "tests/gpu/test_dpo.py",
    "tests/gpu/test_",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports create lives to the end, so no garbage collection needs to walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:A fast path is lost")  # a `SlowPathWarning`


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its own objects as leaked


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in LONGEST_FIRST])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's cache. pytest-xdist's workers share only the compiled kernels."""
    cache, base = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    os.environ["LOFTSHARD_CACHE"] = str(cache)
    if "PYTEST_XDIST_WORKER" in os.environ:
        (base.parent / "kernels").mkdir(exist_ok=True)
        (cache / "kernels").symlink_to(base.parent / "kernels")
