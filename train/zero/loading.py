"""Read and verify one rank's partitions, from shards of any world size, in the background.

Reading, hashing and copying to the GPU run in threads while the program imports its libraries and builds the
model, so this module needs only torch. The manifest has a checksum for each file and for each whole parameter.
A rank that needs every file verifies by parameter, which is parallel even for one file. Any other reads the
files that overlap its partitions, whole, and verifies by file.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from loftshard.base.distributed import World
from loftshard.base.errors import FormatError
from loftshard.format.layout import overlapping_ranks, partition_range, partition_size
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import DTYPES, TensorFile, element_bytes, tensor_bytes

# Large, since a thread waits for the GIL several times a piece while the main thread imports.
_PIECE_BYTES = 32 * 2**20
_MOST_THREADS = 12
# Below this size an offloaded parameter would save nothing and cost a transfer.
SMALLEST_OFFLOADED_ELEMENTS = 2**12


class ShardLoader:
    """Starts to load when it is made. Any error is raised by `partitions`."""

    def __init__(self, folder: ModelFolder, world: World, offload: bool = False) -> None:
        self._folder, self._world, self._offload = folder, world, offload
        self._tensors: dict[str, Tensor] = {}
        self._cancelled = threading.Event()
        self._per_thread = threading.local()
        background = ThreadPoolExecutor(1, initializer=self._use_device)
        self._loaded = background.submit(self._load)
        background.shutdown(wait=False)

    def partitions(self) -> Iterator[tuple[str, Tensor]]:
        """Wait for all of them, then hand each over, in its stored dtype and padded with zeros."""
        self._loaded.result()
        for name in list(self._tensors):
            yield name, self._tensors.pop(name)

    def close(self) -> None:
        """Stop reading, and free whatever was not handed over."""
        self._cancelled.set()
        self._loaded.exception()
        self._tensors.clear()

    def _load(self) -> None:
        folder, world = self._folder, self._world
        parameters, stored_size = folder.manifest.parameters, folder.world_size
        sizes = {parameter.elements for parameter in parameters}
        needed = overlapping_ranks(sizes, world.process_rank, world.world_size, stored_size)
        files = {stored_rank: folder.rank_file(stored_rank) for stored_rank in needed}
        self._tensors = {name: self._allocate(name) for name in next(iter(files.values())).entries}
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = max(min(cores // world.local_world_size, _MOST_THREADS), 1)
        with ThreadPoolExecutor(count, initializer=self._use_device) as threads:
            if len(files) == stored_size:
                largest_first = sorted(parameters, key=lambda parameter: -parameter.elements)
                tasks = [threads.submit(self._load_parameter, p.name, files) for p in largest_first]
            else:
                tasks = [threads.submit(self._load_file, *item) for item in files.items()]
            try:
                for task in tasks:
                    task.result()
            except BaseException:
                self._cancelled.set()
                raise

    def _load_parameter(self, name: str, files: dict[int, TensorFile]) -> None:
        spec, digest = self._folder.manifest.parameter_by_name[name], hashlib.sha256()
        for stored_rank, file in files.items():
            self._read(name, stored_rank, file, digest.update, with_padding=False)
        if digest.hexdigest() != spec.sha256 and not self._cancelled.is_set():
            self._fail(*files.values())

    def _load_file(self, stored_rank: int, file: TensorFile) -> None:
        spec, digest = self._folder.manifest.file_by_name[file.path.name], hashlib.sha256(file.header_bytes)
        for name in file.entries:
            self._read(name, stored_rank, file, digest.update, with_padding=True)
        if digest.hexdigest() != spec.sha256 and not self._cancelled.is_set():
            self._fail(file)

    def _read(
        self,
        name: str,
        stored_rank: int,
        file: TensorFile,
        verify: Callable[[memoryview], None],
        with_padding: bool,
    ) -> None:
        """Pass a file's bytes of one parameter to `verify`, and keep those of this rank's partition."""
        spec, world = self._folder.manifest.parameter_by_name[name], self._world
        width, target = element_bytes(spec.dtype), self._tensors[name].view(torch.uint8)
        held = partition_range(spec.elements, stored_rank, self._folder.world_size)
        own = partition_range(spec.elements, world.process_rank, world.world_size)
        # In bytes from the start of the file's entry.
        first, last = (width * min(max(edge - held.start, 0), len(held)) for edge in (own.start, own.stop))
        end = file.entries[name].size_bytes if with_padding else width * len(held)
        shift = width * (held.start - own.start)
        for start, stop in pairwise(sorted({*range(0, end, _PIECE_BYTES), first, last, end})):
            if self._cancelled.is_set():
                return
            place = target[start + shift : stop + shift] if first <= start < last else None
            piece = place if place is not None and place.is_cpu else self._buffer(stop - start)
            data = tensor_bytes(piece)
            file.read_into(name, data, start)
            verify(data)
            if place is not None and piece is not place:
                place.copy_(piece)

    def _allocate(self, name: str) -> Tensor:
        spec, world = self._folder.manifest.parameter_by_name[name], self._world
        size, dtype = partition_size(spec.elements, world.world_size), getattr(torch, DTYPES[spec.dtype][0])
        # What is stored in float32 is cast on the host, which keeps the exact values for the optimizer.
        if world.device.type == "cpu" or dtype is torch.float32:
            tensor = torch.empty(size, dtype=dtype, device="cpu")
        elif self._offload and size >= SMALLEST_OFFLOADED_ELEMENTS:
            tensor = torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
        else:
            tensor = torch.empty(size, dtype=dtype, device=world.device)
        held = len(partition_range(spec.elements, world.process_rank, world.world_size))
        if held < size:
            tensor[held:].zero_()
        return tensor

    def _buffer(self, size: int) -> Tensor:
        """This thread's scratch memory. It is pinned on a GPU machine, which makes the copy several times faster."""
        buffer = getattr(self._per_thread, "buffer", None)
        if buffer is None or len(buffer) < size:
            pinned = self._world.device.type != "cpu"
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._per_thread.buffer = buffer
        return buffer[:size]

    def _use_device(self) -> None:
        """A new thread starts on the first GPU, and pinning memory would make a context there."""
        if self._world.device.type != "cpu":
            torch.accelerator.set_device_index(self._world.device.index or 0)

    def _fail(self, *suspects: TensorFile) -> None:
        for file in suspects:
            self._folder.check_file(self._folder.manifest.file_by_name[file.path.name])
        raise FormatError(
            f"The weights that were read from {self._folder.path} are not what its manifest describes. "
            "If the folder was being written, run again. Otherwise copy it again."
        )
