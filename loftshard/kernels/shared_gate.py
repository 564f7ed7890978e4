"""The gate of a shared expert, y += sigmoid(x · weight) * output, in one pass each way. Its weight is frozen."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, gdc_wait


@triton.jit
def _shared_gate(
    x, weight, output, y, scalars,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, MODE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`scalars` gets each token's gate. "backward" has y's gradient in `y`, and leaves the logit's in `scalars`."""
    if EARLY:
        gdc_wait()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    at, live = token * WIDTH + column, column < WIDTH
    if MODE == "backward":
        gate, dy = tl.load(scalars + token).to(tl.float32), tl.load(y + at, live, other=0.0).to(tl.float32)
        d_gate = tl.sum(dy * tl.load(output + at, live, other=0.0).to(tl.float32))
        tl.debug_barrier()  # Every thread reads the gate.
        tl.store(output + at, (dy * gate).to(output.dtype.element_ty), live)
        tl.store(scalars + token, (d_gate * gate * (1 - gate)).to(scalars.dtype.element_ty))
    else:
        values = tl.load(x + at, live, other=0.0).to(tl.float32)
        gate = tl.sigmoid(tl.sum(values * tl.load(weight + column, live, other=0.0).to(tl.float32)))
        tl.store(scalars + token, gate.to(scalars.dtype.element_ty))
        if MODE == "add":
            total = tl.load(y + at, live, other=0.0) + gate * tl.load(output + at, live, other=0.0)
            tl.debug_barrier()  # In a narrow row, several threads hold the same element.
            tl.store(y + at, total.to(y.dtype.element_ty), live)


class SharedGate:
    """Tensors are contiguous [tokens, width]. `weight` is a Parameter, whose data ZeRO-3 may move between calls."""

    def __init__(self, width: int, weight: Tensor) -> None:
        self._weight, padded = weight, triton.next_power_of_2(width)
        fixed = {"WIDTH": width, "PADDED": padded, "num_warps": min(max(padded // 512, 1), 16)}
        self._gate, self._add, self._backward = (
            Launch(_shared_gate, MODE=mode, **fixed) for mode in ("gate", "add", "backward")
        )

    def forward(self, x: Tensor, output: Tensor, y: Tensor | None) -> Tensor:
        """The gates [tokens, 1]. It adds to y, if there is one."""
        gates, launch = x.new_empty((x.shape[0], 1)), self._gate if y is None else self._add
        launch((x.shape[0], 1, 1), x, self._weight, output, output if y is None else y, gates)
        return gates

    def backward(self, dy: Tensor, output: Tensor, gates: Tensor) -> None:
        """Overwrites `output` with its gradient, and `gates` with that of their logits."""
        self._backward((dy.shape[0], 1, 1), dy, self._weight, output, dy, gates)
