"""Hopper's fused GEMM compiles with no GPU, to code that keeps the tensor cores busy; and its plans are sound."""

import random
from dataclasses import replace

import pytest

pytest.importorskip("cuda.bindings")

from loftshard.kernels.hopper import nvrtc
from loftshard.kernels.hopper.config import FEW_TOKENS, INTEGERS, MANY_PAIRS, MANY_TOKENS, ROUNDING, Variant
from loftshard.kernels.hopper.plan import best_plan


@pytest.mark.parametrize(
    "variant",
    [
        Variant(replace(MANY_TOKENS, sizes=(128, 256)), 4, True, False, 4),
        Variant(replace(MANY_PAIRS, sizes=(256,)), 3, True, True, 4, grouped=True),
        Variant(FEW_TOKENS, 2, False, True, 1),
        Variant(replace(INTEGERS, sizes=(256,)), 8, True, False, 4),
        Variant(ROUNDING, 4, True, True, 1),
    ],
    ids=["forward", "grouped backward", "few tokens", "INT8", "rounding"],
)
def test_nvrtc_neither_spills_registers_nor_serializes_wgmma(variant):
    cubin, report = nvrtc.compile_cubin(variant.sources())
    assert cubin.startswith(b"\x7fELF") and " 0 bytes spill stores" in report
    assert "Performance Loss" not in report and "warning" not in report


def test_machine_code_is_compiled_once_for_each_source(monkeypatch):
    sources = [{"a.cu": f"__global__ void write(int* to) {{ *to = {value}; }}"} for value in (1, 2)]
    first, second = map(nvrtc.cached_cubin, sources)
    monkeypatch.delattr(nvrtc, "compile_cubin")
    assert nvrtc.cached_cubin(sources[0]) == first != second


def test_a_plan_gives_each_sharer_work_in_at_most_two_tiles():
    """The kernel relies on this: a worker hands sums on only once, and a warp watches all of a tile's sharers."""
    draw, shared = random.Random(0), 0
    for _ in range(2000):
        tokens, width, depth = (int(2 ** draw.uniform(low, 16)) for low in (0, 3, 3))
        tiles, multiprocessors = FEW_TOKENS if tokens <= 64 else MANY_TOKENS, draw.choice([78, 114, 132])
        plan = best_plan(tiles, tokens, width, depth, multiprocessors)
        assert plan.sharers <= plan.workers <= multiprocessors // tiles.cluster and plan.workers
        assert plan.shared_tiles <= plan.sharers <= plan.shared_tiles * min(-(-depth // 128), 30)
        shared += plan.sharers > 0
    assert shared > 100
