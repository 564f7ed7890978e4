"""Give a source more tokens: a larger config, and a new row in every table that token ids index.

A token's rows start as the mean of the rows of the pieces that it used to be split into. So it reads much as
its text did, it differs from the other new tokens, and its logit is never above the largest of its pieces'.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor

from loftshard.base.console import warn
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.hf.detokenize import detokenize
from loftshard.hf.meta_model import build_meta_model
from loftshard.hf.stored.files import StoredTensor
from loftshard.hf.text_config import TextConfig

_ROW_MULTIPLE = 64  # A table that has it keeps it: the head's GEMM is much slower at an odd size.
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_DEFINITION, _TEKKEN = "tokenizer.json", "tekken.json"


@dataclass(frozen=True)
class AddedTokens:
    tokenizer: Any  # with them
    ids: Mapping[str, int]
    pieces: Mapping[int, Sequence[int]]  # for each new id, the old ids of its text
    known: int  # the rows below this belong to the source's tokens
    old_size: int  # of the tables
    size: int

    def extended(self, table: Tensor) -> Tensor:
        """Rows that belong to no token get the mean row, whose logit is low."""
        mean = table[: self.known].mean(0, dtype=torch.float32).to(table.dtype)
        grown = torch.cat([table, mean.expand(self.size - self.old_size, *mean.shape)])
        for token, pieces in self.pieces.items():
            grown[token] = table[list(pieces)].float().mean(0) if pieces else mean
        return grown

    def extended_copy(self, stored: StoredTensor) -> StoredTensor:
        """An MTP layer may keep its own copies of the tables, which must stay the vocabulary's size."""
        if len(stored.shape) != 2 or not stored.shape[0] == self.old_size < self.size:
            return stored
        return replace(stored, shape=(self.size, stored.shape[1]), read=partial(self._read, stored))

    def _read(self, stored: StoredTensor) -> Tensor:
        return self.extended(stored.read())


def add_tokens(tokenizer: Any, tokens: Sequence[str], config: Any) -> AddedTokens | None:
    """Add to the tokenizer those that it lacks. They use a table's spare rows first."""
    old_size, known = TextConfig.of(config).vocab_size, len(tokenizer)
    pieces = {token: tokenizer(token, add_special_tokens=False)["input_ids"] for token in tokens}
    vocabulary = tokenizer.get_vocab()
    for token, ids in list(pieces.items()):
        if token in vocabulary or (len(ids) == 1 and detokenize(tokenizer, ids) == token):
            warn(f"--add-tokens {token!r} is in the vocabulary already, so it is left as it is.")
            del pieces[token]
    if not pieces:
        return None
    if any(hasattr(getattr(config, name, None), "vocab_offset") for name in config.sub_configs):
        raise UserError(
            f"The model type {config.model_type!r} reads every id past its text's as an image or audio token, so "
            "--add-tokens cannot be used. Use the tokens that its tokenizer keeps in reserve."
        )
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in pieces])
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in pieces}
    if taken := set(ids.values()) & set(vocabulary.values()):
        raise UserError(
            f"The tokenizer's ids have gaps, so --add-tokens would reuse the id {min(taken)}. Use the tokens "
            "that it keeps in reserve."
        )
    multiple = 1 if old_size % _ROW_MULTIPLE else _ROW_MULTIPLE
    size = max(old_size, -(-(max(ids.values()) + 1) // multiple) * multiple)
    usable = {
        ids[token]: [piece for piece in old if piece < old_size and piece != tokenizer.unk_token_id]
        for token, old in pieces.items()
    }
    return AddedTokens(tokenizer, ids, usable, min(known, old_size), old_size, size)


def write_tokens(tokenizer: Any, folder: Path, names: set[str]) -> set[str]:
    """Add the tokens to the source's files, which are in `folder`, and return the files' new names.

    Saving the tokenizer anew would lose settings that processors and other runtimes read.
    """
    if _TEKKEN in names:  # It cannot hold them, and some runtimes would prefer it.
        saved = () if _DEFINITION in names else map(Path, tokenizer.save_pretrained(folder))
        (folder / _TEKKEN).unlink()
        names = names - {_TEKKEN} | {path.relative_to(folder).as_posix() for path in saved if path.is_file()}
    tokens = {
        index: {field: getattr(token, field) for field in _TOKEN_FIELDS}
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    edited = {_DEFINITION, "added_tokens.json"} & names | {"tokenizer_config.json"}
    for name in edited:
        document = read_json(folder / name) if name in names else {}
        if name == _DEFINITION:
            listed = {entry["id"]: entry for entry in document["added_tokens"]}
            document["added_tokens"] = [
                listed.get(index) or {"id": index, **tokens[index]} for index in sorted({*listed, *tokens})
            ]
        elif name == "added_tokens.json":
            document |= {token["content"]: i for i, token in tokens.items() if i >= tokenizer.vocab_size}
        else:
            document["added_tokens_decoder"] = {str(index): token for index, token in tokens.items()}
        (folder / name).write_text(
            json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8"
        )
    return names | edited


def token_tables(model: Any, trust_remote_code: bool) -> set[str]:
    """The tensors of a meta model that have a row for each token: those that would grow with the vocabulary."""
    larger = with_vocab_size(model.config, TextConfig.of(model.config).vocab_size + 1)
    probe = build_meta_model(larger, trust_remote_code=trust_remote_code).state_dict()
    return {name for name, tensor in model.state_dict().items() if tensor.shape != probe[name].shape}


def with_vocab_size(config: Any, size: int) -> Any:
    """A copy of transformers' config."""
    resized, old_size = copy.deepcopy(config), TextConfig.of(config).vocab_size
    for section in (resized, TextConfig.of(resized).config):
        for name in _size_fields(section.to_dict(), old_size):
            setattr(section, name, size)
    return resized


def set_vocab_size(document: dict[str, Any], config: Any, size: int) -> None:
    """Edit config.json's contents, which may leave the size to its default, or keep a nested one at the top."""
    text = TextConfig.of(config)
    nested = [name for name in config.sub_configs if getattr(config, name, None) is text.config]
    section = next((document[name] for name in nested if document.get(name)), document)
    section |= dict.fromkeys(_size_fields(text.config.to_dict(), text.vocab_size), size)
    document |= dict.fromkeys(_size_fields(document, text.vocab_size), size)


def _size_fields(fields: Mapping[str, Any], old_size: int) -> list[str]:
    """Some models have a second table, such as per-layer embeddings, with a size of its own."""
    return [name for name, value in fields.items() if "vocab_size" in name and value == old_size]
