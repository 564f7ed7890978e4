"""Replay functions as CUDA graphs. One that cannot be captured runs eagerly, and so does any on the CPU."""

import gc
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch

from loftshard.base.console import warn
from loftshard.base.errors import first_line
from loftshard.kernels.split_k import scratch_on


class Graphs:
    """They share one pool of memory, so a function leaves its results only in tensors that outlive it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._graphs = device, dict[Hashable, tuple[Any, object]]()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.failure: str | None = None if self._stream else "no GPU"  # why functions run eagerly
        self.captures = 0
        # It keeps the pool through a `clear`. Abandoned pools would pile up, since no capture can free them.
        self._first: Any = None

    def clear(self) -> None:
        """Call this when a tensor that they use has moved."""
        self._graphs.clear()

    def lacks(self, key: Hashable) -> bool:
        return self.failure is None and key not in self._graphs

    def capture(self, key: Hashable, function: Callable[[], None]) -> None:
        """This also runs the function twice."""
        assert self._stream
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                function()  # It compiles the kernels, and grows this stream's scratch memory to its full size.
                try:
                    # The scratch is replaced if a later graph needs more, and this one must keep its own.
                    self._graphs[key] = self._recorded(function), scratch_on(self._device, 0)
                    self.captures += 1
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    self.failure = f"capturing it raised {type(error).__name__}: {first_line(error)}"
                    warn(
                        f"The decoding step runs without a CUDA graph, several times slower: {self.failure}."
                    )
        finally:
            caller.wait_stream(self._stream)

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        if key in self._graphs:
            self._graphs[key][0].replay()
        else:
            function()

    def _recorded(self, function: Callable[[], None]) -> Any:
        # A capture that fails can leave torch's allocator unusable, so a host sync is looked for before it starts.
        with warnings.catch_warnings(), ExitStack() as undo:
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            function()
        torch.cuda.current_stream(self._device).synchronize()
        graph, pool = torch.cuda.CUDAGraph(), self._first and self._first.pool()
        with ExitStack() as undo:
            if gc.isenabled():  # It could free another graph, which CUDA forbids during a capture.
                gc.disable()
                undo.callback(gc.enable)
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            undo.callback(graph.capture_end)
            function()
        self._first = self._first or graph
        return graph
