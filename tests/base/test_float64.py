"""Training makes no float64 on a device that lacks it. Fake tensors stand in for such a device's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from loftshard.objectives.dpo import DPO
from train.batching import summed
from train.zero.engine import _sum_of_squares


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not (isinstance(result, torch.Tensor) and result.dtype is torch.float64) or result.is_cpu
        return result


@pytest.fixture
def values(monkeypatch):
    monkeypatch.setattr("loftshard.base.float64.has_float64", lambda device: device.type == "cpu")
    with FakeTensorMode(allow_non_fake_inputs=True), WithoutFloat64():
        yield torch.empty(7, device="meta")


def test_the_terms_of_dpo_are_summed_on_the_host(values):
    batch = SimpleNamespace(label_edges=np.array([0, 3, 7]), examples=[0])
    terms = DPO().terms(values, batch, np.zeros((1, 2), np.float32))
    assert terms["loss"].device == values.device
    assert all(each.is_cpu and each.dtype is torch.float64 for each in summed([terms, terms]).values())


def test_so_is_the_gradient_norm(values):
    assert _sum_of_squares([values, values]).is_cpu
