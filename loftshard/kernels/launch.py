"""Launch a Triton kernel with little work on the host.

Triton's own launcher binds and classifies every argument at every call. With few tokens that takes longer
than the kernel, so a `Launch` does it once and then goes straight to the compiled kernel.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor

LaunchGrid = tuple[int, int, int]


def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter, on the CPU."""
    return bool(triton.knobs.runtime.interpret)


def multiprocessors(device: torch.device) -> int:
    # The interpreter stands in for a small GPU, so that it splits its work too.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def current_stream(device: torch.device) -> int:
    return triton.runtime.driver.active.get_current_stream(device.index) if device.type == "cuda" else 0


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@contextmanager
def compiling_together() -> Iterator[None]:
    """Calls of `Launch.compile` in here run side by side, and have all ended at the exit."""
    with ThreadPoolExecutor(max_workers=8) as threads, triton.AsyncCompileMode(threads):
        yield


def architecture() -> int:
    """The compute capability that kernels are compiled for, such as 90; or 0 in the interpreter."""
    return 0 if interpreting() else triton.runtime.driver.active.get_current_target().arch


class Launch:
    """A kernel whose trailing arguments and compile options are `fixed`, on one device.

    The leading arguments come with each call: a tensor, then tensors and integers, always of the same types.
    An integer must be in the kernel's `do_not_specialize`, and below 2³¹ unless it is declared `tl.int64`.

    From Hopper on, a kernel that takes `EARLY` is launched while the one before it ends, which saves about
    2 µs. If `EARLY` is set, it must call `gdc_wait` before it touches memory.
    """

    def __init__(self, kernel: Any, **fixed: Any) -> None:
        if "EARLY" in kernel.arg_names:
            fixed["EARLY"] = fixed["launch_pdl"] = architecture() >= 90
        # The default until Triton 3.10, and what the kernels were tuned and tested with.
        self._kernel, self._fixed = kernel, {"enable_fp_fusion": True, **fixed}
        trailing = [fixed[name] for name in kernel.arg_names if name in fixed]
        self._trailing = [value.data_ptr() if isinstance(value, Tensor) else value for value in trailing]
        self._start: Callable[[LaunchGrid, list[Any]], None] | None = None
        self._interpreted = interpreting()

    def compile(self, *leading: Any) -> Any:
        """Compile now, not at the first call. A dtype may stand for a tensor."""
        if self._interpreted:
            return None
        types = [value.dtype if isinstance(value, Tensor) else value for value in leading]
        return self._kernel.warmup(*types, grid=(1,), **self._fixed)

    def __call__(self, grid: LaunchGrid, *leading: Any) -> None:
        arguments, low_bits = [], 0
        for value in leading:
            if type(value) is not int:
                value = value.data_ptr()
                low_bits |= value
            arguments.append(value)
        if low_bits & 15 or self._interpreted:  # the compiled kernel takes its pointers to be aligned
            self._kernel[grid](*leading, **self._fixed)
            return
        if self._start is None:
            self._start = _starter(self.compile(*leading), leading[0].device)
        self._start(grid, arguments + self._trailing)


def _starter(compiled: Any, device: torch.device) -> Callable[[LaunchGrid, list[Any]], None]:
    """The call that Triton's launcher ends in, as PyTorch's compiler makes it: with no profiling hooks."""
    run = compiled.run  # This loads the kernel, so `function` is read after it.
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    stream_of, index = triton.runtime.driver.active.get_current_stream, device.index
    return lambda grid, arguments: run(*grid, stream_of(index), *handles, *arguments)
