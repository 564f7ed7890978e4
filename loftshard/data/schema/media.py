"""Recognise images, audio and video in a record. Left out, they would have a model answer about what is not there."""

from typing import Any

from loftshard.base.errors import UserError

IMAGE = "an image"
_KINDS = {"image": IMAGE, "img": IMAGE, "audio": "audio", "video": "a video"}
_STARTS = ("", "decoded_", "input_", "question_", "source_", "chosen_", "rejected_")
_ENDINGS = (
    *("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_filepath", "_filename", "_list"),
    *("_bytes", "_base64", "_b64", "0", "1", "_0", "_1"),  # Of numbered columns, the first is enough.
)
COLUMNS = frozenset(start + kind + ending for start in _STARTS for kind in _KINDS for ending in _ENDINGS)


def kind_of(name: str) -> str | None:
    """What a column, or a part of this type such as `input_audio`, holds."""
    return next((kind for word, kind in _KINDS.items() if word in name), None)


def holds_any(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in ("", "[]", "none", "null", "nan")
    if isinstance(value, list):
        return any(map(holds_any, value))
    return bool(value) and not isinstance(value, int | float)


def refusal(where: str, holder: str, name: str) -> UserError:
    return UserError(
        f"{where}: {holder} holds {kind_of(name)}, and only text and images can be trained on. Remove the records "
        f"that have audio or video; or, if the text stands without them, remove {holder}."
    )
