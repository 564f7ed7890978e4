"""A full-precision model, opened for reading one tensor at a time."""

from functools import cached_property
from pathlib import Path

from prep.errors import UserError
from prep.format.manifest import SourceIdentity
from prep.hf.hub import Location, weight_files
from prep.hf.meta_model import build_meta_model, load_config
from prep.hf.structure import read_structure
from prep.hf.towers import tower_paths
from prep.hf.weights import Checkpoint


class SourceModel:
    """Building one needs only the config. The first use of `checkpoint` fetches and checks the weights."""

    def __init__(self, location: Location, trust_remote_code: bool = False) -> None:
        self.location = location
        self.config = load_config(location.folder, trust_remote_code)
        self.meta_model = build_meta_model(self.config, trust_remote_code=trust_remote_code)
        self.structure = read_structure(self.meta_model)
        self.identity = SourceIdentity(location.name, location.revision, self.config.model_type)

    @cached_property
    def weight_files(self) -> list[Path]:
        return weight_files(self.location)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        model = self.meta_model
        checkpoint = Checkpoint(model, self.weight_files, self.structure.aliases, tower_paths(model))
        if missing := [name for name in model.required_buffers if name not in checkpoint]:
            raise UserError(
                f"The checkpoint has no tensor for {missing[0]}. It is incomplete, or not the model that "
                "config.json describes. Download or copy the model again."
            )
        return checkpoint
