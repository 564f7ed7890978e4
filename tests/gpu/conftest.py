"""These tests need a card. Those that ask for `device` also run on the CPU, in Triton's interpreter."""

import os

import numpy as np
import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def pytest_runtest_setup(item):
    if not ("device" in item.fixturenames if INTERPRETED else torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def device(monkeypatch):
    if not INTERPRETED:
        return torch.device("cuda", 0)
    from triton.runtime import interpreter

    # Triton 3.6 reads a loop's bounds with int(array), which NumPy refuses from 2.4 on.
    def patch_tensor(tensor, scope, stock=interpreter._patch_lang_tensor):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)

    # The interpreter types a comparison as its operands, so a broadcast one makes a mask of integers.
    # Triton 3.9 then reads that mask's bytes as they are.
    def compare(builder, left, right, operation, stock=interpreter.InterpreterBuilder.binary_op):
        result = stock(builder, left, right, operation)
        if operation in COMPARISONS:
            return interpreter.TensorHandle(result.data.astype(bool), interpreter.tl.int1)
        return result

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", compare)
    return torch.device("cpu")


@pytest.fixture
def dtype():
    """The interpreter computes with NumPy, which has no bf16."""
    return torch.float32 if INTERPRETED else torch.bfloat16


@pytest.fixture
def rounding(dtype):
    """The relative error, in the norm, that one rounding to `dtype` leaves at most."""
    return 2.0**-9 if dtype is torch.bfloat16 else 1e-6
