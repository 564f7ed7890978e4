"""Write safetensors files whose headers are planned first, so that no file is ever held in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from loftshard.base.documents import write_json
from loftshard.format.safetensors_io import TensorEntry, TensorFileWriter, dtype_name, tensor_bytes

Advance = Callable[[int], object]


@dataclass(frozen=True)
class Piece:
    """Tensors that are computed together and stay in one file."""

    entries: tuple[TensorEntry, ...]
    compute: Callable[[], Iterable[Tensor]]  # their values, in order

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.entries)


def total_bytes(pieces: Iterable[Piece]) -> int:
    return sum(piece.size_bytes for piece in pieces)


def write_file(path: Path, pieces: Sequence[Piece], advance: Advance) -> None:
    with TensorFileWriter(path, [entry for piece in pieces for entry in piece.entries]) as writer:
        for piece in pieces:
            _write_piece(writer, piece)
            advance(piece.size_bytes)


def write_model(folder: Path, pieces: Sequence[Piece], max_shard_bytes: int, advance: Advance) -> None:
    """Write the weights as transformers does: one file, or several and an index."""
    by_key = {piece.entries[0].name: piece for piece in pieces}
    split = split_state_dict_into_shards_factory(
        by_key,
        get_storage_size=lambda piece: piece.size_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    weight_map: dict[str, str] = {}
    for name, keys in split.filename_to_tensors.items():
        write_file(folder / name, [by_key[key] for key in keys], advance)
        weight_map |= {entry.name: name for key in keys for entry in by_key[key].entries}
    if split.is_sharded:
        index = {"metadata": {"total_size": total_bytes(pieces)}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def _write_piece(writer: TensorFileWriter, piece: Piece) -> None:
    for entry, tensor in zip(piece.entries, piece.compute(), strict=True):
        assert (dtype_name(tensor.dtype), tuple(tensor.shape)) == (entry.dtype, entry.shape), entry.name
        writer.write(tensor_bytes(tensor))
