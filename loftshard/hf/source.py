"""A published model, opened for reading one tensor at a time."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.format.local_paths import drop_saved_paths
from loftshard.format.manifest import MODEL, FileSpec, SourceIdentity
from loftshard.format.writer import copy_model_files, describe_file
from loftshard.hf.added_tokens import (
    AddedTokens,
    add_tokens,
    set_vocab_size,
    token_tables,
    with_vocab_size,
    write_tokens,
)
from loftshard.hf.hub import Location, weight_files
from loftshard.hf.meta_model import build_meta_model, load_config
from loftshard.hf.stored.quantization_config import remove_quantization
from loftshard.hf.structure import read_structure
from loftshard.hf.towers import tower_paths
from loftshard.hf.weights import Checkpoint


class SourceModel:
    """Building one needs only the config. The first use of `checkpoint` fetches and checks the weights."""

    def __init__(self, location: Location, trust_remote_code: bool = False) -> None:
        self.location = location
        self.config = load_config(location.folder, trust_remote_code)
        self.meta_model = build_meta_model(self.config, trust_remote_code=trust_remote_code)
        self.structure = read_structure(self.meta_model)
        self.identity = SourceIdentity(location.name, location.revision, self.config.model_type)
        self.added: AddedTokens | None = None
        self._published, self._trust_remote_code = self.meta_model, trust_remote_code

    def add_tokens(self, tokenizer: Any, tokens: Sequence[str]) -> None:
        """From here on, this is the model with those tokens. Call it before `checkpoint` is used."""
        self.added = add_tokens(tokenizer, tokens, self.config)
        if self.added and self.added.size != self.added.old_size:
            self.config = with_vocab_size(self.config, self.added.size)
            self.meta_model = build_meta_model(self.config, trust_remote_code=self._trust_remote_code)
            self.structure = read_structure(self.meta_model)

    @cached_property
    def weight_files(self) -> list[Path]:
        return weight_files(self.location)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        model = self._published
        checkpoint = Checkpoint(model, self.weight_files, self.structure.aliases, tower_paths(model))
        if missing := [name for name in model.required_buffers if name not in checkpoint]:
            raise UserError(
                f"The checkpoint has no tensor for {missing[0]}. It is incomplete, or not the model that "
                "config.json describes. Download or copy the model again."
            )
        if self.added:
            checkpoint.add_rows(self.added, token_tables(model, self._trust_remote_code))
        return checkpoint

    def write_model_files(self, folder: Path) -> list[FileSpec]:
        """Config, tokenizer and processor: byte for byte, but for decoded weights, added tokens and local paths."""
        names = set(self.location.model_files)
        copy_model_files(self.location.folder, names, folder)
        config = self.location.read_config()
        remove_quantization(config)
        if self.added:
            set_vocab_size(config, self._published.config, self.added.size)
            names = write_tokens(self.added.tokenizer, folder, names)
        if config != self.location.read_config():
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        if not self.location.revision:
            drop_saved_paths(folder, names)
        return [describe_file(folder, name, MODEL) for name in sorted(names)]
