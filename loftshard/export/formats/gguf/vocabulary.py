"""A tokenizer as GGUF metadata.

llama.cpp does not run a tokenizer's definition. It has two algorithms, byte-level BPE and SentencePiece's
BPE, and a list of named pre-tokenizers. So the definition that training used must equal a known one.
"""

import json
from collections.abc import Collection
from enum import IntEnum
from typing import Any

from loftshard.export.formats.gguf.architectures import NotForGguf
from loftshard.export.formats.gguf.writer import Metadata


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPACE = "▁"
_EDITED_SHARE = 1e-4  # Publishers rename a few pieces after training, and those then have no merges.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_LEAD, _WHITESPACE = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _CONTRACTIONS + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _WHITESPACE
_QWEN2 = _CONTRACTIONS + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _WHITESPACE
_QWEN35 = _CONTRACTIONS + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _WHITESPACE
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _WHITESPACE
)

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_GPT2 = _BYTES | {"use_regex": True}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# By llama.cpp's name: the pre-tokenizer's steps, and whether a word that is a token skips the merges.
_PRE_TOKENIZERS = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _GPT2], False),
    "llama-bpe": ([_split(_LLAMA3), _BYTES], True),
    "smaug-bpe": ([_split(_LLAMA3), _BYTES], False),
    "qwen2": ([_split(_QWEN2), _BYTES], False),
    "qwen35": ([_split(_QWEN35), _BYTES], False),
    "tekken": ([_split(_TEKKEN), _BYTES], True),
}

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
# It follows _MARK_SPACES, so it finds nothing to split.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
# SentencePiece's normalizer and pre-tokenizer as one list of steps, and where they put a space before a text:
# `prepend` also after each added token; `always` likewise, but only where there is none; `first` only at the start.
_SENTENCEPIECE = [
    ([_MARK_SPACES], "never"),
    ([_MARK_SPACES, _IDLE_SPLIT], "never"),
    ([{"type": "Prepend", "prepend": _SPACE}, _MARK_SPACES], "prepend"),
    *(
        ([{"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}], scheme)
        for scheme in ("never", "first", "always")
    ),
]


class Vocabulary:
    """Refuses a tokenizer that llama.cpp cannot reproduce. `size` is the number of rows of the embeddings."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise NotForGguf(f"its tokenizer, a {type(tokenizer).__name__}, has no tokenizer.json to go by")
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        self._bpe = bpe = definition["model"]
        if bpe["type"] != "BPE":
            raise NotForGguf(f"its tokenizer is {bpe['type']}, not BPE")
        if used := [key for key in ("continuing_subword_prefix", "end_of_word_suffix") if bpe[key]]:
            raise NotForGguf(f"its tokenizer sets {used[0]}")
        # A token with no embedding, such as a text model's leftover image token, is dropped.
        self._added = [token for token in definition["added_tokens"] if token["id"] < size]
        self.size, self._unknown = size, tokenizer.unk_token_id
        self._model = tokenizer.backend_tokenizer.model
        self.space_prefix = "never"

        normalizers, splitters = _steps(definition["normalizer"]), _steps(definition["pre_tokenizer"])
        if bpe["byte_fallback"] and not any(step["type"] == "ByteLevel" for step in splitters):
            self.metadata = self._sentencepiece(normalizers + splitters)
        else:
            self.metadata = self._byte_level(normalizers, splitters)

    def token_types(self, silent: Collection[int]) -> list[int]:
        """llama.cpp prints the token that ends an answer, unless it is a control token."""
        kinds = enumerate(self.metadata["token_type"])
        return [
            _Kind.CONTROL.value if i in silent and kind == _Kind.USER_DEFINED else kind for i, kind in kinds
        ]

    def _byte_level(self, normalizers: list[Any], splitters: list[Any]) -> Metadata:
        # NFC leaves nearly all real text as it is.
        if other := [step["type"] for step in normalizers if step["type"] != "NFC"]:
            raise NotForGguf(f"its tokenizer has a {other[0]} normalizer")
        found = (splitters, self._bpe["ignore_merges"])
        name = next((name for name, known in _PRE_TOKENIZERS.items() if known == found), None)
        if name is None:
            raise NotForGguf(f"its tokenizer's pre-tokenizer is none of {', '.join(_PRE_TOKENIZERS)}")
        tokens, kinds = self._tokens()
        # llama.cpp wants at least one merge. This one never applies, since it has no left half.
        merges = [" ".join(pair) for pair in self._bpe["merges"]] or [" "]
        return {"model": "gpt2", "pre": name, "tokens": tokens, "token_type": kinds, "merges": merges}

    def _sentencepiece(self, steps: list[Any]) -> Metadata:
        prefix = next((prefix for known, prefix in _SENTENCEPIECE if known == steps), None)
        if prefix is None or self._bpe["ignore_merges"]:
            raise NotForGguf("its tokenizer's normalizer and pre-tokenizer are not SentencePiece's")
        self.space_prefix, pieces = prefix, self._bpe["vocab"]
        tokens, kinds = self._tokens()
        for byte in range(256):
            if (index := pieces.get(f"<0x{byte:02X}>")) is not None:
                kinds[index] = _Kind.BYTE.value
            elif byte >= 128 or chr(byte) not in pieces:
                raise NotForGguf(f"its tokenizer has no token for the byte 0x{byte:02X}")
        for token in self._added:
            # llama.cpp prints these as they are, where it prints an ordinary piece's marks as spaces.
            if (
                kinds[token["id"]] == _Kind.USER_DEFINED
                and _SPACE in token["content"]
                and token["content"] in pieces
            ):
                kinds[token["id"]] = _Kind.NORMAL.value

        # llama.cpp joins the two neighbours that make the piece with the highest score.
        ranks: dict[str, int] = {}
        for left, right in self._bpe["merges"]:
            ranks.setdefault(left + right, len(ranks))
        self._check_merges([t for t, kind in zip(tokens, kinds, strict=True) if kind == _Kind.NORMAL])
        scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
        return {"model": "llama", "pre": "default", "tokens": tokens, "token_type": kinds, "scores": scores}

    def _check_merges(self, pieces: list[str]) -> None:
        """A tokenizer that SentencePiece trained has a merge for every way to make a piece of two others."""
        known, merges = set(pieces), set(map(tuple, self._bpe["merges"]))
        splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        missing = (pair for pair in splits if known.issuperset(pair) and pair not in merges)
        unjoined = {"".join(pair): pair for pair in missing if len(self._model.tokenize("".join(pair))) > 1}
        if len(unjoined) > _EDITED_SHARE * len(pieces):
            left, right = next(iter(unjoined.values()))
            raise NotForGguf(f"its tokenizer does not join {left!r} and {right!r}, and llama.cpp would")

    def _tokens(self) -> tuple[list[str], list[int]]:
        """The text and kind of the token at each row of the embeddings."""
        rows = {index: (text, _Kind.NORMAL) for text, index in self._bpe["vocab"].items()}
        if max(rows) >= self.size:
            raise NotForGguf(f"its tokenizer has {max(rows) + 1} tokens for {self.size} embeddings")
        for token in self._added:
            rows[token["id"]] = (token["content"], _Kind.CONTROL if token["special"] else _Kind.USER_DEFINED)
        if self._bpe["byte_fallback"] and self._unknown in rows:
            rows[self._unknown] = (rows[self._unknown][0], _Kind.UNKNOWN)
        filled = [rows.get(index) or (f"[UNUSED_ROW_{index}]", _Kind.UNUSED) for index in range(self.size)]
        return [text for text, _ in filled], [kind.value for _, kind in filled]


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list, without the settings that affect only offsets."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        parts = stage.get("normalizers") or stage.get("pretokenizers") or []
        return [step for part in parts for step in _steps(part)]
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}]
