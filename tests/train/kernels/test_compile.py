"""The kernels compile for Ampere and Hopper, with no card, exactly as the product would launch them."""

import os
import re

import pytest
import torch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs the compiler")

from triton.backends.compiler import GPUTarget  # noqa: E402

from prep.format.codebook import default_codebook  # noqa: E402
from prep.format.layout import MatrixSpec, lay_out  # noqa: E402
from train.kernels.cross_entropy import cross_entropy_in_place  # noqa: E402
from train.kernels.launch import Launch, compiling_together  # noqa: E402
from train.kernels.linear.dequantize import Dequantize  # noqa: E402
from train.kernels.linear.fp8 import Fp8Matmul  # noqa: E402
from train.kernels.linear.gemm import FusedMatmul  # noqa: E402
from train.kernels.linear.lora import TritonLoraProducts  # noqa: E402
from train.kernels.linear.triton_path import TILINGS  # noqa: E402
from train.kernels.rms_norm import RmsNorm  # noqa: E402
from train.kernels.rope import Rotary  # noqa: E402
from train.kernels.swiglu import SwiGlu  # noqa: E402
from train.kernels.swiglu_lora import SwiGluLoraBackward  # noqa: E402

CPU, BF16 = torch.device("cpu"), torch.bfloat16
SMALLEST_SHARED_MEMORY = 99 * 1024  # of the cards from Ampere on


class AbsentCard:
    """All that Triton's compiler asks of a driver."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return f"sm_{self.architecture}"  # Triton keeps compiled kernels by device.

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def architecture(request, monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentCard(request.param))
    return request.param


def spec_of(bits, scale_format="int8", lora_rank=64):
    spec = MatrixSpec("", 4096, 4096, bits, default_codebook(bits), lora_rank, 1.0, scale_format=scale_format)
    return lay_out("", [spec]).matrices[0]


def check(compiled, architecture):
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SMALLEST_SHARED_MEMORY
    early = architecture == 90 and "cross_entropy" not in compiled.name
    first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom)\.global|cp\.async", compiled.asm["ptx"]).group()
    assert compiled.metadata.launch_pdl == (first == "griddepcontrol.wait") == early


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_low_bit_kernels_compile_to_tensor_core_code(architecture, bits):
    spec = spec_of(bits, "float32" if bits == 2 else "int8")
    kernels = [FusedMatmul(spec, CPU, TILINGS[0][backward], backward) for backward in (False, True)]
    kernels.append(Dequantize(spec, CPU, [spec.rows]))
    with compiling_together():
        for kernel in kernels:
            kernel.compile(BF16)
    for compiled in (kernel.compile(BF16) for kernel in kernels):
        assert ("wgmma.mma_async" if architecture == 90 else "mma.sync") in compiled.asm["ptx"]
        check(compiled, architecture)


@pytest.mark.parametrize("lora_rank", [64, 128])
def test_the_lora_kernels_fit_the_smallest_shared_memory(architecture, lora_rank):
    products = TritonLoraProducts(spec_of(4, lora_rank=lora_rank), [2048, 1024, 1024], CPU)
    with compiling_together():
        products.compile(BF16)
    for compiled in products.compile(BF16):
        check(compiled, architecture)


def test_the_other_kernels_compile(architecture, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        Launch, "__call__", lambda launch, _, *leading: compiled.append(launch.compile(*leading))
    )
    x, packed = torch.empty(2, 256, dtype=BF16), torch.empty(8, dtype=BF16)
    norm, rotary, swiglu = RmsNorm(256, 1e-5), Rotary(2, 128, 256, 1e-5), SwiGlu(256, 256)
    norm.add_and_forward(x, x, x)
    norm.backward(x, x, x, x)
    rotary.forward(x, x, x, x)
    rotary.backward(x, x, x, x, x)
    swiglu.forward(x, x)
    swiglu.backward(x, x, x)
    SwiGluLoraBackward(spec_of(4), spec_of(4))(x, x, x, x, x, x)
    cross_entropy_in_place(x, torch.zeros(2, dtype=torch.int64), 1.0, 30.0, differentiate=True)
    Dequantize(spec_of(4), CPU)(packed, BF16)
    for backward in (False, True) if architecture == 90 else ():
        fp8 = Fp8Matmul(spec_of(4), CPU, backward)
        fp8.narrow(x, fp8.unpack(packed)[1])
    assert len(compiled) == (13 if architecture == 90 else 9)
    for kernel in compiled:
        check(kernel, architecture)
