"""The kernels compile without a GPU, as the product would launch them, and fit each generation's shared memory.

Compiling is slow, so a GEMM is compiled only at its largest tile config, and the bit widths are spread over the
generations. sm_80, sm_86 and sm_120 all multiply with `mma.sync`, so most kernels are compiled for one of them.
AMD's gfx942 stands for the portable kernels: Triton's own wheel has no compiler for Intel's GPUs.
"""

# ruff: noqa: E402

import os
import re

import pytest
import torch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs the compiler")

from triton.backends.compiler import GPUTarget

from loftshard.format.codebook import default_codebook
from loftshard.format.layout import BLOCK_SIZE, MatrixSpec, lay_out
from loftshard.kernels.attention import triton_path as attention
from loftshard.kernels.cross_entropy import cross_entropy_in_place
from loftshard.kernels.gated_norm import GatedNorm
from loftshard.kernels.launch import Launch
from loftshard.kernels.linear.dequantize import Dequantize
from loftshard.kernels.linear.fp8 import Fp8Gemm
from loftshard.kernels.linear.gemm import LowBitGemm
from loftshard.kernels.linear.int8.matrix import Int8Matrix
from loftshard.kernels.linear.lora import TritonLoraGemms
from loftshard.kernels.linear.triton_path import TILE_CONFIGS
from loftshard.kernels.mixers import WIDEST_KEY
from loftshard.kernels.mixers.convolution import convolve
from loftshard.kernels.mixers.delta_rule import DeltaLaunches
from loftshard.kernels.moe.gate import Gate, WeightedGate
from loftshard.kernels.moe.permute import collect_rows, sort_pairs
from loftshard.kernels.moe.router import Router, RouterRule
from loftshard.kernels.moe.routing import Routing
from loftshard.kernels.moe.triton_path import (
    DENSE_TILES,
    LOWBIT_TILES,
    NARROW_TILES,
    GroupedGemm,
    GroupedWeightGradient,
)
from loftshard.kernels.rms_norm import RmsNorm
from loftshard.kernels.rope import Rotary
from loftshard.kernels.swiglu import SwiGlu
from loftshard.quantize.solver.gptq_triton import gptq_block_triton
from loftshard.quantize.solver.rtn import lookup_table
from tests.support.pipelining import rings_overwritten_while_read
from tests.support.prefixes import tree_of

CPU, BF16 = torch.device("cpu"), torch.bfloat16
AMD = "gfx942"  # the MI300, whose warps are 64 wide
# The most that one block may use. NVIDIA's are from the CUDA C++ Programming Guide's table of compute capabilities.
SHARED_MEMORY_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99, AMD: 64}
TENSOR_CORE_INSTRUCTION = {90: "wgmma.mma_async", 100: "tcgen05.mma", AMD: "v_mfma"}  # or else mma.sync
BITS = {80: 2, 86: 8, 90: 4, 100: 3, 120: 4, AMD: 4}
# A GEMM takes seconds to compile. sm_86 has the least shared memory, so it gets both directions.
BACKWARD = {80: [True], 86: [False, True], 90: [False], 100: [False], 120: [True], AMD: [True]}


class AbsentGpu:
    """All that Triton's compiler asks of a driver."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return f"absent {self.architecture}"  # Triton keeps compiled kernels by device.

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return (
            GPUTarget("hip", AMD, 64)
            if self.architecture == AMD
            else GPUTarget("cuda", self.architecture, 32)
        )


@pytest.fixture
def architecture(request, monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentGpu(request.param))
    # No check reads the machine code or its line table, and optimizing them is most of the time.
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    return request.param


@pytest.fixture
def compiled(monkeypatch):
    """The kernels given to Triton's own launcher, which here only compiles them."""
    compiled = []

    def compile_only(kernel, grid):
        return lambda *arguments, **fixed: compiled.append(kernel.warmup(*arguments, grid=grid, **fixed))

    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    return compiled


def on(*architectures):
    ids = [each if each == AMD else f"sm_{each}" for each in architectures]
    return pytest.mark.parametrize("architecture", architectures, indirect=True, ids=ids)


def spec_of(bits=4, lora_rank=64, **details):
    scale_format = "float32" if bits == 2 else "int8"
    spec = MatrixSpec(
        "", 4096, 4096, bits, default_codebook(bits), lora_rank, 1.0, scale_format=scale_format, **details
    )
    return lay_out("", [spec]).matrices[0]


def first_argument(compiled):
    """A pointer, with what the compiler assumes of it."""
    return re.search(r"tt\.func public @\w+\((%\w+: !tt\.ptr.*?), %", compiled.asm["ttir"]).group(1)


def check(compiled, architecture, tensor_cores=False, any_size=True):
    code = compiled.asm["amdgcn" if architecture == AMD else "ptx"]
    assert compiled.kernel
    assert compiled.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024, compiled.name
    if tensor_cores:
        assert TENSOR_CORE_INSTRUCTION.get(architecture, "mma.sync") in code, compiled.name
    if architecture == AMD:
        assert compiled.metadata.num_warps * 64 <= 1024, compiled.name
        # A pointer so marked reaches only 2 GiB. The first one is to a tensor that may be larger.
        assert ("pointer_range" not in first_argument(compiled)) == any_size, compiled.name
        return
    assert not rings_overwritten_while_read(compiled.asm["ttgir"]), compiled.name
    # A kernel that is launched early must wait for the one before it, before it touches memory.
    first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom)\.global|cp\.async", code).group()
    assert compiled.metadata.launch_pdl == (first == "griddepcontrol.wait"), compiled.name


@on(*SHARED_MEMORY_KIB)
def test_the_dense_gemms_use_tensor_cores(architecture):
    spec = spec_of(BITS[architecture], lora_rank=128)
    kernels = [LowBitGemm(spec, CPU, TILE_CONFIGS[-1][back], back) for back in BACKWARD[architecture]]
    for kernel in (*kernels, Dequantize(spec, CPU, [spec.rows])):
        check(compiled := kernel.compile(BF16), architecture, tensor_cores=True)
        assert getattr(compiled.metadata, "launch_pdl", False) == (architecture in (90, 100, 120))


@on(86, 90, 100, AMD)
def test_the_int8_kernels_use_tensor_cores(architecture):
    matrix = Int8Matrix(spec_of(BITS[architecture], lora_rank=128), [2048, 1024, 1024], CPU, BF16)
    for kernel in matrix.directions[True][
        0 if architecture in (90, AMD) else -1 :
    ]:  # on the others, the GEMM alone
        check(kernel.compile(), architecture, tensor_cores=True)


@on(86, 100, 120, AMD)
def test_the_grouped_gemms_use_tensor_cores(architecture):
    spec, shape = spec_of(BITS[architecture], experts=8), (8, 4096, 4096)
    _, *tiles = LOWBIT_TILES[-1]
    kernels = [
        GroupedGemm(shape, back, spec.lora_rank, tiles[back], (spec, CPU)) for back in BACKWARD[architecture]
    ]
    if architecture in (86, AMD):
        kernels += [
            GroupedGemm(shape, False, spec.lora_rank, DENSE_TILES),
            GroupedWeightGradient(*shape, (False, True)),
        ]
    for kernel in kernels:
        check(kernel.compile(BF16), architecture, tensor_cores=True)


@on(90)
def test_the_shrink_gemm_that_copies_its_rows_waits_for_each_product(architecture):
    check(GroupedGemm((8, 64, 1024), False, 0, NARROW_TILES, spreads=True).compile(BF16), architecture, True)


@on(90)
def test_a_ring_with_no_spare_buffer_is_found(architecture):
    ttgir = GroupedGemm((8, 64, 1024), False, 0, NARROW_TILES).compile(BF16).asm["ttgir"]
    assert not rings_overwritten_while_read(ttgir)
    assert len(rings_overwritten_while_read(ttgir.replace("memdesc<3x", "memdesc<2x"))) == 2


@on(86, 90, AMD)
def test_the_elementwise_kernels_compile(architecture, monkeypatch):
    monkeypatch.setattr(
        Launch, "__call__", lambda launch, _, *leading: check(launch.compile(*leading), architecture)
    )
    x, packed = torch.empty(2, 256, dtype=BF16), torch.empty(8, dtype=BF16)
    norm, swiglu = RmsNorm(256, 1e-5, x, 1.0), SwiGlu(256, 256, gelu=True)
    norm.add_and_forward(x, x)
    norm.backward(x, x, x, recompute=True)
    RmsNorm(256, 1e-5, None).backward(x, x)
    for rotary in (Rotary(2, 128, (256, 128), 32, 32, 1e-5, x), Rotary(2, 128, (256, 128), epsilon=1e-5)):
        rotary.forward(x, (x, x))
        rotary.backward(x, (x, x), x)
    GatedNorm(256, 1e-5, x, 0.0).run(x, x, x)
    convolve(x, x.T, x[0], (torch.zeros(2, dtype=torch.int32),) * 2, 1, silu=True)
    convolve(x, x.T[:, :2], None, (x[0].int(),) * 2, 1, True, tree_of((1, 1), (-1, 0)).tree)
    swiglu.forward(x, x)
    swiglu.backward(x, x, x)
    Dequantize(spec_of(), CPU)(packed, BF16)
    for backward in (False, True) if architecture == 90 else ():
        fp8 = Fp8Gemm(spec_of(), CPU, backward)
        fp8.quantize(x, fp8.unpack(packed)[1])
    cross_entropy_in_place(x, torch.zeros(2, dtype=torch.int64), 1.0, 30.0, differentiate=True)
    routing = Routing(torch.zeros(2, 1, dtype=torch.int64), 4)
    router = Router(256, 512, RouterRule(8, normalized=True), x, None)
    router.backward(choice := router.forward(x, x), choice.weights, x)
    collect_rows(x, sort_pairs(routing.chosen, 4)[2])
    WeightedGate(Gate(limit=7.0, interleaved=True), 4, 128, biased=True).backward(x, x, routing, x, x)


@on(86, AMD)
def test_the_widest_attention_fits_a_small_shared_memory(architecture):
    for width in (256,) if architecture == AMD else (256, 512):  # On AMD, the narrower one takes more.
        launches = attention.make_launches(attention.SMALL_TILES, [(2, width, 2 * width)] * 3, 0.1, 30.0)
        for compiled in attention.compile_together(launches, BF16):
            check(compiled.result(), architecture, tensor_cores=True)


@on(86, 90, AMD)
def test_the_delta_rule_fits_at_the_widest_key_with_no_warpgroup_instruction(architecture):
    launches = DeltaLaunches([(2, WIDEST_KEY, 2 * WIDEST_KEY)] * 3, normalize=True)
    for compiled in launches.compile(BF16, torch.float32, BF16):
        check(compiled, architecture, tensor_cores=architecture == AMD)
        if architecture != AMD:
            assert "mma.sync" in compiled.asm["ptx"] and "wgmma" not in compiled.asm["ptx"]


@on(90, AMD)
def test_the_kernels_for_prefix_trees_fit(architecture):
    """On Hopper, at the width that takes the most shared memory."""
    tiles, width = (attention.HOPPER_TILES, 256) if architecture == 90 else (attention.SMALL_TILES, 64)
    launches = attention.make_launches(tiles, [(2, width, 512)] * 3, 0.1, 0.0, tree=True)
    for compiled in attention.compile_together(launches, BF16, tree=True):
        check(compiled.result(), architecture, tensor_cores=True)
    launches = DeltaLaunches([(2, WIDEST_KEY, 2 * WIDEST_KEY)] * 3, normalize=True, tree=True)
    for compiled in launches.compile(BF16, torch.float32, BF16):
        check(compiled, architecture)
        assert "wgmma" not in compiled.asm.get("ptx", "")


@on(*SHARED_MEMORY_KIB)
def test_the_gptq_kernel_compiles(architecture, compiled):
    block = torch.empty(1, BLOCK_SIZE, BLOCK_SIZE)
    gptq_block_triton(block, block, torch.empty(1, 2, BLOCK_SIZE), lookup_table(default_codebook(4), CPU))
    (kernel,) = compiled
    check(kernel, architecture, any_size=False)  # Triton's own launcher compiles again for large tensors.


@on(86, 90, 100, AMD)
def test_the_lora_gemms_fit_at_the_largest_rank(architecture):
    dropout = 0.1 if architecture == 86 else 0.0
    for compiled in TritonLoraGemms(spec_of(lora_rank=128), [2048, 1024, 1024], CPU, dropout).compile(BF16):
        check(compiled, architecture)


@on(90, AMD)
def test_an_unaligned_tensor_gets_a_kernel_of_its_own(architecture, compiled):
    RmsNorm(256, 1e-5, None).forward(torch.empty(257, dtype=BF16)[None, 1:])
    check(compiled[0], architecture)
    assert "divisibility" not in first_argument(compiled[0])
