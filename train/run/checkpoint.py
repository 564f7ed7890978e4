"""Save and load checkpoints and the adapter: the trained parameters, whole, in one checksummed file.

A checkpoint adds Adam's moments for the active block. Its step number is all the other state there is: the
learning rate, the data position, BAdam's block and the random state are each a function of it.

Only rank 0 touches the file, and one partition at a time travels between it and the other ranks. So the file
does not depend on the world size, and the ranks need no shared disk.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from loftshard.base.console import note, warn
from loftshard.base.distributed import World
from loftshard.base.errors import FormatError, UserError
from loftshard.format.checksummed import open_checksummed, writing_checksummed
from loftshard.format.layout import partition_range, partition_size
from loftshard.format.safetensors_io import (
    TensorEntry,
    TensorFile,
    dtype_name,
    element_bytes,
    empty_tensor,
    tensor_bytes,
)
from loftshard.run.adapter import check_run_metadata, rows_name, run_metadata, token_rows
from loftshard.run.folder import ADAPTER_NAME, Run
from train.zero.engine import MOMENTS, BlockOptimizer
from train.zero.partitions import Partitions


def save_checkpoint(optimizer: BlockOptimizer, run: Run, step: int) -> None:
    """Save the state after `step` steps."""
    partitions = optimizer.partitions
    world = partitions.world
    # --init-from may have brought trained parameters that this run leaves as they are.
    carried = sorted(partitions.model.options.trained.difference(optimizer.plan.names))
    tensors: dict[str, Tensor] = {name: partitions.value(name) for name in (*optimizer.plan.names, *carried)}
    if optimizer.plan.locate(step)[1]:  # else the next step starts a fresh Adam
        engine = optimizer.engine_for(step)
        tensors |= {f"{kind}/{name}": engine.moment(name, kind) for name in engine.names for kind in MOMENTS}
    entries = [
        TensorEntry(
            key, dtype_name(tensor.dtype), tuple(partitions.parameters[key.rpartition("/")[2]].ds_shape)
        )
        for key, tensor in tensors.items()
    ]
    path = run.checkpoint_path(step)
    try:
        if world.is_main:
            path.parent.mkdir(exist_ok=True)
        save_whole(world, path, entries, tensors.__getitem__, _metadata(partitions, step))
    except OSError as error:
        raise UserError(
            f"The checkpoint {path} could not be written: {error.strerror}. Earlier checkpoints are intact. "
            "Free some disk space, then continue with --resume."
        ) from error


def resume(optimizer: BlockOptimizer, run: Run) -> int:
    """Restore the newest intact checkpoint, and return its step; 0 if the run has none yet."""
    partitions = optimizer.partitions
    world = partitions.world
    with world.sync_errors():
        file = _newest_intact(run, partitions) if world.is_main else None
    step = world.broadcast_json(int(file.metadata["step"]) if file else 0)
    entries = shared_entries(world, file)
    load_values(partitions, file, entries)
    if steps_taken := optimizer.plan.locate(step)[1]:
        engine = optimizer.engine_for(step)
        engine.init_moments(steps_taken)
        for entry in entries:
            kind, _, name = entry.name.rpartition("/")
            if kind:
                engine.moment(name, kind).copy_(load_partition(world, file, entry))
    return step


def save_adapter(partitions: Partitions, run: Path, step: int, name: str = ADAPTER_NAME) -> None:
    manifest = partitions.folder.manifest
    entries = [
        # Trained in full, `packed` holds real weights, and is stored as the shards store it.
        TensorEntry(
            key, "BF16" if key.endswith(".packed") else "F32", tuple(partitions.parameters[key].ds_shape)
        )
        for key in (
            *(spec.name for spec in manifest.parameters),
            *sorted(map(rows_name, partitions.token_rows)),
        )
        if key in partitions.model.options.trained
    ]
    save_whole(partitions.world, run / name, entries, partitions.value, _metadata(partitions, step))


def _metadata(partitions: Partitions, step: int) -> dict[str, str]:
    return run_metadata(partitions.folder.manifest.model_id, step, partitions.token_rows)


def load_values(partitions: Partitions, file: TensorFile | None, entries: list[TensorEntry]) -> None:
    """Lay a file's parameters over the shards'. Every rank calls this; only rank 0 has `file`."""
    for entry in entries:
        if entry.name in partitions.parameters:
            partitions.set_value(entry.name, load_partition(partitions.world, file, entry))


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
        writing_checksummed(path, entries, metadata) if world.is_main else nullcontext(lambda _: None)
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
    """This rank's partition of one tensor, on the host. Every rank calls this; only rank 0 has `file`."""

    def read(piece: Tensor, start: int) -> None:
        if file:
            file.read_into(entry.name, tensor_bytes(piece), start * piece.element_size())

    return _dealt(world, entry, read)


def scatter(world: World, whole: Tensor | None, entry: TensorEntry) -> Tensor:
    """The same, of a tensor that rank 0 holds."""

    def read(piece: Tensor, start: int) -> None:
        if whole is not None:
            piece.copy_(whole.flatten()[start : start + len(piece)])

    return _dealt(world, entry, read)


def _dealt(world: World, entry: TensorEntry, read: Callable[[Tensor, int], None]) -> Tensor:
    size = partition_size(torch.Size(entry.shape).numel(), world.world_size)
    own = None
    for target, held in _ranges(world, entry):
        piece = empty_tensor(entry.dtype, (size,)).zero_()
        if held:
            read(piece[: len(held)], held.start)
        if target:
            piece = piece.to(world.device)
            world.broadcast(piece, 0)
        if target == world.process_rank:
            own = piece.cpu()
    assert own is not None
    return own


def shared_entries(world: World, file: TensorFile | None) -> list[TensorEntry]:
    """The entries of rank 0's file, on every rank."""
    listing = world.broadcast_json(
        [(e.name, e.dtype, e.shape) for e in file.entries.values()] if file else []
    )
    return [TensorEntry(name, dtype, tuple(shape)) for name, dtype, shape in listing]


def _ranges(world: World, entry: TensorEntry) -> Iterator[tuple[int, range]]:
    elements = torch.Size(entry.shape).numel()
    return ((r, partition_range(elements, r, world.world_size)) for r in range(world.world_size))


def _newest_intact(run: Run, partitions: Partitions) -> TensorFile | None:
    damaged: list[Path] = []
    for path in run.checkpoints().values():
        try:
            file = open_checksummed(path, "Falling back to an earlier checkpoint.")
        except FormatError as error:
            warn(str(error))
            damaged.append(path)
            continue
        check_run_metadata(file, partitions.folder)
        if token_rows(file) != partitions.token_rows:
            raise file.fault("has other token rows than the run's settings.json lists")
        for broken in damaged:  # or they would count as the newest, and intact ones would be deleted
            broken.replace(broken.with_suffix(".damaged"))
        note(f"Resuming from {path}, after step {file.metadata['step']}.")
        return file
    if damaged:
        raise FormatError(
            f"Every checkpoint in {damaged[0].parent} is damaged. "
            "Restore one, or start again with another --out."
        )
    if (run.path / ADAPTER_NAME).exists():
        raise UserError(
            f"{run.path} has an adapter but no checkpoint to resume from, and starting again would overwrite it. "
            "Restore its checkpoints folder, or choose another --out."
        )
    note(f"{run.path} has no checkpoint yet, so the run starts from its first step.")
    return None
