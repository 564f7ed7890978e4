"""All that the kernels need to know about a kind of GPU. No other module asks for a maker or an architecture."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class Target:
    """The defaults ask nothing that is particular to one maker."""

    unsupported: str | None = None  # why the Triton kernels do not apply
    hopper: bool = False  # It has the fused CUDA GEMM, and tiles of its own.
    lookup: Literal["shuffle", "gather"] = "gather"  # A shuffle is inline PTX, for warps of 32.
    early_launch: bool = False  # programmatic dependent launch
    limits_registers: bool = False  # whether its compiler has `maxnreg`
    # These two keep every kernel within 64 KiB of shared memory, through which gathered weights pass in float32.
    most_stages: int = 2
    deepest_lowbit_tile: int = 64
    # The attention kernels, the quickest first. PyTorch in blocks takes what none of them does.
    attention: tuple[Literal["cudnn", "flash", "triton", "sdpa"], ...] = ("triton", "sdpa")
    widest_flash_head: int = 0
    eight_bit: tuple[str, ...] = ("int8",)  # the types that the frozen GEMMs can run in
    splits_k: bool = True  # Split-K needs a barrier that orders global memory. Intel's orders only shared.
    decodes: bool = True  # The fast decoder reaches all the rows' allocations from one pointer.
    multiprocessors_property: str = "multi_processor_count"

    def compile_options(self, asked: dict[str, Any]) -> dict[str, Any]:
        """A launch's fixed arguments and options, as this target's compiler takes them."""
        # Fusion is the default until Triton 3.10, and what the kernels were tuned and tested with.
        options = {"enable_fp_fusion": True, **asked}
        if options.get("EARLY"):
            options["launch_pdl"] = True
        if not self.limits_registers:
            options.pop("maxnreg", None)
        return options | {name: min(asked[name], self.most_stages) for name in _STAGES if name in asked}


_STAGES = ("num_stages", "STAGES")  # of all a kernel's loops, and of one
_AMD_WITH_MATRIX_CORES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def _nvidia(capability: int) -> Target:
    """SDPA is left out: where the other kernels do not apply, it would keep the whole score matrix."""
    if capability < 80:
        return Target("an NVIDIA GPU before compute capability 8.0", attention=(), eight_bit=())
    hopper = capability == 90
    return Target(
        hopper=hopper,
        lookup="shuffle",
        early_launch=capability >= 90,
        limits_registers=True,
        most_stages=8,
        deepest_lowbit_tile=256,
        # PyTorch's FlashAttention is written for Ampere.
        attention=("cudnn", "triton", "flash") if hopper else ("flash", "triton"),
        # Consumer GPUs lack the shared memory for the backward pass of wider heads.
        widest_flash_head=256 if capability in (80, 90, 100) else 192,
        eight_bit=("int8", "fp8") if capability >= 89 else ("int8",),
    )


def describe(backend: str, architecture: Any = None) -> Target:
    """By Triton's names, such as ("cuda", 90), ("hip", "gfx942") or ("xpu",). The interpreter is ("cpu",)."""
    if backend == "cuda":
        return _nvidia(architecture)
    if backend == "hip" and architecture.startswith(_AMD_WITH_MATRIX_CORES):
        return Target()
    if backend == "hip":
        return Target("an AMD GPU before the MI200 and RDNA 3", eight_bit=())
    if backend == "xpu":
        return Target(splits_k=False, decodes=False, multiprocessors_property="gpu_subslice_count")
    if backend == "cpu":  # It runs NVIDIA's tiles, for the tests.
        return Target(deepest_lowbit_tile=256)
    return Target("not a GPU of NVIDIA's, AMD's or Intel's", eight_bit=())


@cache
def target_of(device: torch.device) -> Target:
    """It needs no Triton. torch calls AMD's GPUs "cuda" too."""
    if device.type != "cuda":
        return describe(device.type)
    if torch.version.hip:
        return describe("hip", torch.cuda.get_device_properties(device).gcnArchName)
    major, minor = torch.cuda.get_device_capability(device)
    return describe("cuda", 10 * major + minor)
