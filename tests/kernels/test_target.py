"""Which kernels each kind of GPU gets, from what torch says of it."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import loftshard
from loftshard.base.errors import UserError
from loftshard.kernels import dispatch
from loftshard.kernels.target import target_of
from loftshard.model.attention import AttentionKind


@pytest.fixture
def gpu(request, monkeypatch):
    """ROCm gives an MI200 the compute capability of an H100."""
    triton = pytest.importorskip("triton")
    kind = request.param
    monkeypatch.setattr(torch.version, "hip", "7.0" if str(kind).startswith("gfx") else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0) if torch.version.hip else kind)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=kind))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this GPU")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: None))
    yield torch.device(kind if kind in ("xpu", "mps") else "cuda", 0)
    target_of.cache_clear()
    dispatch.forget_choices()


@pytest.mark.parametrize(
    ("gpu", "attention", "in_float32", "eight_bit"),
    [
        ((7, 5), "PyTorch in blocks", "PyTorch in blocks", ""),
        ((8, 6), "FlashAttention", "PyTorch in blocks", "int8"),
        ((9, 0), "Triton", "PyTorch in blocks", "int8 fp8"),
        ((10, 0), "FlashAttention", "PyTorch in blocks", "int8 fp8"),
        ("gfx90a:sramecc+:xnack-", "Triton", "PyTorch SDPA", "int8"),
        ("gfx1100", "Triton", "PyTorch SDPA", "int8"),
        ("gfx1030", "PyTorch SDPA", "PyTorch SDPA", ""),
        ("xpu", "Triton", "PyTorch SDPA", "int8"),
        ("mps", "PyTorch SDPA", "PyTorch SDPA", ""),
    ],
    indirect=["gpu"],
    ids=str,
)
def test_each_gpu_gets_the_kernels_that_it_can_run(gpu, attention, in_float32, eight_bit):
    kind = AttentionKind(128, 128, capped=False, plain=True)
    assert [kind.path(gpu, dtype).name for dtype in (torch.bfloat16, torch.float32)] == [
        attention,
        in_float32,
    ]
    assert dispatch.triton_runs_on(gpu) == bool(eight_bit)
    assert dispatch.is_hopper(gpu) == (attention == "Triton" and "fp8" in eight_bit)
    for each in dispatch.EIGHT_BIT:
        if each in eight_bit:
            dispatch.require_eight_bit(each, gpu)
        else:
            with pytest.raises(UserError, match=f"--compute {each} needs"):
                dispatch.require_eight_bit(each, gpu)


def test_only_the_target_asks_what_a_gpu_is():
    def holders(pattern):
        sources = Path(loftshard.__file__).parent.rglob("*.py")
        return [path.name for path in sources if re.search(pattern, path.read_text())]

    assert holders(r"get_device_capability|gcnArchName") == ["target.py"]
    assert holders(r"triton\.language\.extra") == ["launch.py"]
