"""The weights under the keys that `save_pretrained` writes, for a merged model or an adapter's base."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from torch import Tensor

from loftshard.export.stream import Piece
from loftshard.export.weights import TrainedModel
from loftshard.format.safetensors_io import TensorEntry, dtype_name
from loftshard.hf.weights import SavedGroup, as_saved, saved_groups

# For each matrix that a format stores in low bits, by name: a function from its saved key to its tensors.
Packers = Mapping[str, Callable[[str], Piece]]


def model_pieces(model: TrainedModel, merged: Collection[str], packers: Packers | None = None) -> list[Piece]:
    """Every weight. A matrix with no packer is dequantized: to Q + sBA if `merged` names it, else to Q."""
    packers = packers or {}
    pieces = []
    for shapes in model.parts():
        for group in saved_groups(model.skeleton, shapes):
            members = [group]
            if group.converted and any(name in packers for name in group.names):
                # Packed codes cannot be joined or split, so these keep the model's own names.
                members = [SavedGroup((name,), {name: shapes[name]}) for name in group.names]
            for member in members:
                if member.names[0] in packers:
                    pieces.append(packers[member.names[0]](*member.keys))
                else:
                    pieces.append(_plain_piece(model, member, merged))
    return [*pieces, *carried_pieces(model)]


def carried_pieces(model: TrainedModel) -> list[Piece]:
    """The source's tensors that training did not use, such as a vision tower's, bit for bit."""
    file = model.shards.carried()
    if file is None:
        return []
    return [Piece((entry,), partial(map, file.read, [key])) for key, entry in file.entries.items()]


def _plain_piece(model: TrainedModel, group: SavedGroup, merged: Collection[str]) -> Piece:
    dtype = dtype_name(model.dtype_of(group.names[0]))
    entries = tuple(TensorEntry(key, dtype, shape) for key, shape in group.keys.items())
    return Piece(entries, partial(_plain_values, model, group, merged))


def _plain_values(model: TrainedModel, group: SavedGroup, merged: Collection[str]) -> list[Tensor]:
    return as_saved(model.skeleton, group, {name: model.read(name, name in merged) for name in group.names})
