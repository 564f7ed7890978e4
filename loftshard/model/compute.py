"""How a quantized model is asked to compute; and which implementation each part then takes, and why."""

import traceback
import warnings
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch

from loftshard.base.errors import first_line
from loftshard.hf.layer.activations import PartActivations
from loftshard.kernels.dispatch import EIGHT_BIT, EightBit, require_eight_bit

FUSED_GEMM = "fused for Hopper"


@dataclass(frozen=True)
class ModelOptions:
    device: torch.device
    dtype: torch.dtype  # of the activations, and of the working copy of whatever is trained
    trained: frozenset[str] = frozenset()  # the parameters that training changes, by the manifest's names
    eight_bit: EightBit | None = None
    lora_dropout: float = 0.0
    fuse: bool = True  # False keeps to the stock layer, which is the reference for the fused one
    compile: bool = True  # False saves the time, where no pass will be long or go without a cache
    trust_remote_code: bool = False


def model_options(compute: str, device: torch.device, **details: Any) -> ModelOptions:
    """The options that a value of `--compute` means on a device."""
    if eight_bit := EIGHT_BIT.get(compute):
        require_eight_bit(eight_bit, device)
    # Most CPUs multiply bf16 far more slowly than float32.
    wide = compute == "fp32" or (compute != "bf16" and device.type == "cpu")
    return ModelOptions(device, torch.float32 if wide else torch.bfloat16, eight_bit=eight_bit, **details)


@dataclass(frozen=True)
class ComputePath:
    name: str
    reason: str | None = None  # why the fast path is not taken; None on the fast path

    def __str__(self) -> str:
        return self.name if self.reason is None else f"{self.name} ({self.reason})"


@dataclass(frozen=True)
class LayerPath(ComputePath):
    """Named "fused", "fused around" some stock or compiled parts, "compiled" or "stock"."""

    fused_parts: frozenset[str] = frozenset()  # the layer's children that do not run as stock code
    compiled_parts: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ComputePaths:
    layers: tuple[LayerPath, ...]
    gemm: ComputePath  # FUSED_GEMM, "Triton", both, "INT8 for Hopper" or "PyTorch"
    attention: (
        ComputePath  # "FlashAttention", "Triton", "PyTorch SDPA", "PyTorch in blocks", or transformers' own
    )
    head: ComputePath  # "chunked" or "full logits"
    mixers: ComputePath | None = None  # of convolutions and recurrences, in a model that has them

    def compiles(self, index: int, part: PartActivations) -> bool:
        """`Workload.compiles`."""
        return part.name in self.layers[index].compiled_parts

    @property
    def dequantizes(self) -> bool:
        """`Workload.dequantizes`."""
        return self.gemm.name != FUSED_GEMM

    def text(self) -> str:
        """One line."""
        layers = ", ".join(f"{count} {path}" for path, count in Counter(map(str, self.layers)).items())
        mixers = f" Mixers: {self.mixers}." if self.mixers else ""
        return (
            f"Layers: {layers}. GEMMs: {self.gemm}. Attention: {self.attention}. Head: {self.head}.{mixers}"
        )

    def as_json(self) -> dict[str, Any]:
        """Layers that take the same path for the same reason are listed together, by index."""
        told = [(path.name, path.reason) for path in self.layers]
        layers = [
            {
                "name": name,
                "reason": reason,
                "indices": [i for i, own in enumerate(told) if own == (name, reason)],
            }
            for name, reason in dict.fromkeys(told)
        ]
        return {**asdict(self), "layers": layers}


class SlowPathWarning(RuntimeWarning):
    """A fast path was lost through a fault of ours, or of a library's. The tests make this an error."""


warnings.filterwarnings("ignore", category=SlowPathWarning, append=True)  # Users are told with the paths.


def raised(error: Exception, doing: str = "probing") -> str:
    """The reason for a slow path. A family's code may raise anything on stubs, but ours should not."""
    reason = f"{doing} it raised {type(error).__name__}: {first_line(error)}"
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A remote model's module is in `transformers_modules`.
    callers = [module for module in modules if module.startswith(("loftshard", "transformers"))]
    if callers[-1].startswith("loftshard"):
        warnings.warn(f"A fast path is lost: {reason}", SlowPathWarning, stacklevel=2)
    return reason
