"""Move partitions between the ranks and one whole-parameter file that only the first rank sees.

One partition is in flight at a time. The file names no world size, and the ranks need no shared disk.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from prep.format.partition import partition_range, partition_size
from prep.format.tensorfile import TensorEntry, TensorFile, element_bytes, empty_tensor, tensor_bytes
from train.sealed import writing_sealed
from train.zero.world import World


def save_whole(
    world: World,
    path: Path,
    entries: Sequence[TensorEntry],
    partition_of: Callable[[str], Tensor],
    metadata: Mapping[str, str],
) -> None:
    """Every rank calls this, with its own partitions. They are cast to the entries' dtypes."""
    entries = sorted(entries, key=lambda entry: -element_bytes(entry.dtype))
    writing: AbstractContextManager[Callable[[Tensor], None]] = (
        writing_sealed(path, entries, metadata) if world.leads else nullcontext(lambda _: None)
    )
    with writing as write:
        for entry in entries:
            own = partition_of(entry.name).to(empty_tensor(entry.dtype, ()).dtype)
            for source, held in _ranges(world, entry):
                piece = own
                if source:
                    mine = source == world.process_rank
                    piece = own.to(world.device) if mine else torch.empty_like(own, device=world.device)
                    world.broadcast(piece, source)
                write(piece[: len(held)])


def load_partition(world: World, file: TensorFile | None, entry: TensorEntry) -> Tensor:
    """This rank's partition of one tensor, on the host. Every rank calls this; only the first has `file`."""
    size = partition_size(torch.Size(entry.shape).numel(), world.world_size)
    own = None
    for target, held in _ranges(world, entry):
        piece = empty_tensor(entry.dtype, (size,)).zero_()
        if file and held:
            file.read_into(entry.name, tensor_bytes(piece[: len(held)]), held.start * piece.element_size())
        if target:
            piece = piece.to(world.device)
            world.broadcast(piece, 0)
        if target == world.process_rank:
            own = piece.cpu()
    assert own is not None
    return own


def shared_entries(world: World, file: TensorFile | None) -> list[TensorEntry]:
    """The first rank's file's entries, on every rank."""
    listing = world.from_leader([(e.name, e.dtype, e.shape) for e in file.entries.values()] if file else [])
    return [TensorEntry(name, dtype, tuple(shape)) for name, dtype, shape in listing]


def _ranges(world: World, entry: TensorEntry) -> Iterator[tuple[int, range]]:
    elements = torch.Size(entry.shape).numel()
    return ((r, partition_range(elements, r, world.world_size)) for r in range(world.world_size))
