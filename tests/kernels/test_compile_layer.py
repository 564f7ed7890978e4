"""More of the fused layer's kernels compile, at real models' sizes."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.kernels.latent_heads import LatentHeads
from loftshard.kernels.launch import Launch
from loftshard.kernels.moe.router import Router, RouterRule
from loftshard.kernels.rope import Rotary
from loftshard.kernels.shared_gate import SharedGate
from tests.kernels.test_compile import AMD, architecture, check, on, pytestmark  # noqa: F401


@on(90, AMD)
def test_they_compile(architecture, monkeypatch):  # noqa: F811
    monkeypatch.setattr(
        Launch, "__call__", lambda launch, _, *leading: check(launch.compile(*leading), architecture)
    )
    x = torch.empty(2, 20 * 256, dtype=torch.bfloat16)
    for interleaved in (True, False):
        heads = LatentHeads(20, (192, 64, 256), 576, 64, interleaved)
        heads.backward(heads.forward(x, x, x, (x, x)), x, (x, x))
    rotary, angles = Rotary(40, 128, (15360, 128), 128, 128, 1e-6, x, across=True), (x.float(),) * 2
    rotary.backward(x, angles, rotary.forward(x, angles))
    rule = RouterRule(8, normalized=True, sigmoid=True, scale=2.5, groups=8, kept_groups=4)
    router = Router(7168, 256, rule, None, x.float())
    router.backward(choice := router.forward(x, x), choice.weights, None)
    gate = SharedGate(2048, x)
    gate.backward(x, gate.forward(x, x, None), gate.forward(x, x, x))
