"""Launch a Triton kernel with little work on the host.

Triton's own launcher binds and classifies every argument at every call. With few tokens that takes longer
than the kernel, so a `Launch` does it once and then goes straight to the compiled kernel.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

# Every build of Triton has these, and a kernel calls them only if it is `EARLY`.
from triton.language.extra.cuda import gdc_launch_dependents as gdc_launch_dependents
from triton.language.extra.cuda import gdc_wait as gdc_wait

from loftshard.kernels.target import Target, describe, target_of

LaunchGrid = tuple[int, int, int]


def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter, on the CPU."""
    return bool(triton.knobs.runtime.interpret)


def multiprocessors(device: torch.device) -> int:
    if device.type == "cpu":
        return 4  # The interpreter stands in for a small GPU, so that it splits its work too.
    properties = torch.get_device_module(device).get_device_properties(device)
    return getattr(properties, target_of(device).multiprocessors_property)


def current_stream(device: torch.device) -> int:
    return 0 if device.type == "cpu" else triton.runtime.driver.active.get_current_stream(device.index)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@contextmanager
def compiling_together() -> Iterator[None]:
    """Calls of `Launch.compile` in here run side by side, and have all ended at the exit."""
    with ThreadPoolExecutor(max_workers=8) as threads, triton.AsyncCompileMode(threads):
        yield


def compile_target() -> Target:
    """What Triton compiles for, which is the current device."""
    if interpreting():
        return describe("cpu")
    target = triton.runtime.driver.active.get_current_target()
    return describe(target.backend, target.arch)


@dataclass(frozen=True)
class _Pointer:
    """A tensor, less its size. Given a small one or a dtype, AMD's compiler would reach only 2 GiB from it."""

    dtype: torch.dtype
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


class Launch:
    """A kernel whose trailing arguments and compile options are `fixed`, on one device.

    The leading arguments come with each call: a tensor, then tensors and integers, always of the same types.
    An integer must be in the kernel's `do_not_specialize`, and below 2³¹ unless it is declared `tl.int64`.

    Where the target can, a kernel that takes `EARLY` is launched while the one before it ends, which saves
    about 2 µs. If `EARLY` is set, it must call `gdc_wait` before it touches memory.
    """

    def __init__(self, kernel: Any, **fixed: Any) -> None:
        target = compile_target()
        if "EARLY" in kernel.arg_names:
            fixed["EARLY"] = target.early_launch
        self._kernel, self._fixed = kernel, target.compile_options(fixed)
        trailing = [self._fixed[name] for name in kernel.arg_names if name in fixed]
        self._trailing = [value.data_ptr() if isinstance(value, Tensor) else value for value in trailing]
        self._start: Callable[[LaunchGrid, list[Any]], None] | None = None
        self._interpreted = interpreting()

    def compile(self, *leading: Any) -> Any:
        """Compile now, not at the first call. A dtype may stand for a tensor."""
        if self._interpreted:
            return None
        types = [value.dtype if isinstance(value, Tensor) else value for value in leading]
        aligned = [_Pointer(value) if isinstance(value, torch.dtype) else value for value in types]
        return self._kernel.warmup(*aligned, grid=(1,), **self._fixed)

    def __call__(self, grid: LaunchGrid, *leading: Any) -> None:
        arguments, low_bits = [], 0
        for value in leading:
            if type(value) is not int:
                value = value.data_ptr()
                low_bits |= value
            arguments.append(value)
        if self._interpreted:
            self._kernel[grid](*leading, **self._fixed)
        elif low_bits & 15:  # the compiled kernel takes its pointers to be aligned
            given = (each if type(each) is int else _Pointer(each.dtype, each.data_ptr()) for each in leading)
            self._kernel[grid](*given, **self._fixed)
        else:
            if self._start is None:
                self._start = _starter(self.compile(*leading), leading[0].device)
            self._start(grid, arguments + self._trailing)


def _starter(compiled: Any, device: torch.device) -> Callable[[LaunchGrid, list[Any]], None]:
    """The call that Triton's launcher ends in, as PyTorch's compiler makes it: with no profiling hooks."""
    run = compiled.run  # This loads the kernel, so `function` is read after it.
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    stream_of, index = triton.runtime.driver.active.get_current_stream, device.index
    return lambda grid, arguments: run(*grid, stream_of(index), *handles, *arguments)
