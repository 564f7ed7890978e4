"""Activation offloading: a checkpointed layer's input waits for backward in pinned host memory.

The copies run on a stream of their own. An input goes out while its layer runs forward, and comes back while the
layer above runs backward. The GPU does all the waiting, and the host none.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from loftshard.model.memory_estimate import PINNED_CHUNK_BYTES


class ActivationOffload:
    """The layers of a model share one."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream()
        # Only this stream touches the chunks, so one can be reused at once, however far ahead the host is.
        self.free_chunks: list[Tensor] = []
        self._last: Any = lambda: None

    @contextmanager
    def saving(self, hidden: Tensor) -> Iterator[None]:
        """Around a layer's forward: where autograd would save `hidden`, it saves a copy on the host."""
        place = hidden.data_ptr(), hidden.shape  # Autograd keeps `pack`, which must not keep the tensor.

        def pack(tensor: Tensor) -> Any:
            if (tensor.data_ptr(), tensor.shape) != place or not tensor.is_contiguous():
                return tensor.detach()
            saved = _Offloaded(self, tensor.detach(), self._last)
            self._last = weakref.ref(saved)
            return saved

        def unpack(saved: Any) -> Tensor:
            return saved if isinstance(saved, Tensor) else saved.take()

        self.catch_up()  # Now: autograd may call `pack` only when all the layer's work is queued.
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            self.wait()  # before the memory of `hidden` is reused

    def copy(self, tensor: Tensor, chunks: list[Tensor], to_host: bool) -> None:
        """Start to copy between `tensor` and its chunks."""
        pieces = tensor.view(-1).view(torch.uint8).split(PINNED_CHUNK_BYTES)
        with self._backend.stream(self._stream):
            for piece, chunk in zip(pieces, chunks, strict=True):
                target, source = (chunk[: len(piece)], piece) if to_host else (piece, chunk[: len(piece)])
                target.copy_(source, non_blocking=True)

    def catch_up(self) -> None:
        """Put later copies behind the work queued so far."""
        self._stream.wait_stream(self._backend.current_stream())

    def wait(self) -> None:
        """Put later work behind the copies started so far."""
        self._backend.current_stream().wait_stream(self._stream)

    def chunk(self) -> Tensor:
        if self.free_chunks:
            return self.free_chunks.pop()
        pinned = self.device.type != "cpu"
        return torch.empty(PINNED_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)


class _Offloaded:
    def __init__(self, offload: ActivationOffload, tensor: Tensor, below: Any) -> None:
        """`below` is a weak reference to the input that was saved before this one."""
        self._offload, self._below, self._shape, self._dtype = offload, below, tensor.shape, tensor.dtype
        self._fetched: Tensor | None = None
        self._chunks: list[Tensor] = []
        self._chunks += (offload.chunk() for _ in range(0, tensor.nbytes, PINNED_CHUNK_BYTES))
        offload.copy(tensor, self._chunks, to_host=True)

    def take(self) -> Tensor:
        tensor, self._fetched = self._fetch(), None
        self._offload.wait()
        if below := self._below():
            below._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._offload.device)
            self._offload.catch_up()  # Queued work may still use that memory.
            self._offload.copy(self._fetched, self._chunks, to_host=False)
        return self._fetched

    def __del__(self) -> None:
        self._offload.free_chunks += self._chunks
        if self._fetched is not None:  # Backward stopped short of this layer.
            self._offload.wait()
