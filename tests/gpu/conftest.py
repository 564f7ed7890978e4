"""These tests need a GPU. Those that ask for `device` also run on the CPU, in Triton's interpreter."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.support.interpreter import mend_interpreter

ROOT = Path(__file__).parents[2]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if torch.cuda.is_available():
    # Nearly all the time goes into compiling, and the workers and their ranks need the same kernels at once.
    os.environ["TRITON_CACHE_MANAGER"] = "tests.support.triton_cache:CompileOnce"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    # If this is unset, Inductor moves the cache of each process that it runs in.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


def pytest_collection_modifyitems(items):
    """Left out, not skipped, so that pytest fails if the interpreter has nothing to run."""
    if INTERPRETED:
        items[:] = [item for item in items if "device" in item.fixturenames]


def pytest_runtest_setup():
    if INTERPRETED:
        pytest.importorskip("triton")
    elif not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def device(monkeypatch, request):
    if not INTERPRETED:
        return torch.device("cuda", 0)
    # That file tests the dequantizer itself, and the others only use it.
    mend_interpreter(monkeypatch.setattr, gpu_tiles=request.path.name == "test_lowbit.py")
    return torch.device("cpu")


@pytest.fixture
def cudnn_for_small_passes(monkeypatch):
    monkeypatch.setattr("loftshard.kernels.attention.operators._CUDNN_LEAST_WORK", 0)


@pytest.fixture
def dtype():
    """The interpreter computes with NumPy, which has no bf16."""
    return torch.float32 if INTERPRETED else torch.bfloat16


@pytest.fixture
def rounding(dtype):
    """The relative error, in the norm, that one rounding to `dtype` leaves at most."""
    return 2.0**-9 if dtype is torch.bfloat16 else 1e-6


@pytest.fixture
def quick_gemms(monkeypatch):
    """For a test of what lies between the dense GEMMs, which take most of the interpreter's time."""
    from loftshard.kernels.linear import autograd, projection

    if INTERPRETED:
        monkeypatch.setattr(projection, "triton_reads", lambda *_: False)
        monkeypatch.setattr(projection, "_shared_projection", cache(projection.Projection))
        monkeypatch.setattr(autograd, "_projections", cache(dict))


@pytest.fixture(autouse=True)
def unchecked_kernels(monkeypatch):
    """These tests compare for themselves, and some count calls. test_proof.py and the ranks run the checks."""
    monkeypatch.setattr("loftshard.model.proof.verdicts.proves_on", lambda _: False)
