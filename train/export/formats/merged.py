"""A model that stock transformers loads: the merged model, or an adapter's base."""

from collections.abc import Collection
from functools import partial

from torch import Tensor

from prep.format.safetensors_io import TensorEntry, dtype_name
from prep.hf.weights import SavedGroup, as_saved, saved_groups
from train.export.formats.bitsandbytes import nf4_piece
from train.export.stream import Piece
from train.export.weights import TrainedModel


def model_pieces(model: TrainedModel, merged: bool, in_nf4: Collection[str] = ()) -> list[Piece]:
    """Every weight, under the keys that `save_pretrained` writes. Matrices named `in_nf4` stay packed."""
    pieces = []
    for shapes in model.parts():
        for group in saved_groups(model.skeleton, shapes):
            members = [group]
            if group.converted and any(name in in_nf4 for name in group.names):
                # Packed codes cannot be joined or split, so these keep the model's own names.
                members = [SavedGroup((name,), {name: shapes[name]}) for name in group.names]
            for member in members:
                if member.names[0] in in_nf4:
                    pieces.append(nf4_piece(model, model.matrices[member.names[0]], *member.keys))
                else:
                    pieces.append(_plain_piece(model, member, merged))
    return pieces


def _plain_piece(model: TrainedModel, group: SavedGroup, merged: bool) -> Piece:
    dtype = dtype_name(model.dtype_of(group.names[0]))
    entries = tuple(TensorEntry(key, dtype, shape) for key, shape in group.keys.items())
    return Piece(entries, partial(_plain_values, model, group, merged))


def _plain_values(model: TrainedModel, group: SavedGroup, merged: bool) -> list[Tensor]:
    return as_saved(model.skeleton, group, {name: model.read(name, merged) for name in group.names})
