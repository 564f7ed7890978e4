"""Load a folder's tokenizer, and read what the model's configs say of its tokens."""

import json
import re
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError, first_line

_PLACEHOLDER = re.compile(r"(image|boi|audio|boa|video)_token_(id|index)")
_MEDIA = {"image": "an image", "boi": "an image", "audio": "audio", "boa": "audio", "video": "a video"}


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        # Or merely installing mistral-common would swap in a tokenizer with no template and no offsets.
        return AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        raise UserError(
            f"No tokenizer can be loaded from {folder} ({first_line(error)}). The source model needs its "
            "tokenizer's files, and --trust-remote-code if the tokenizer has its own code."
        ) from error


def listed_ids(stated: int | list[int] | None) -> list[int]:
    """A config's `eos_token_id`, which may be one id, several or none."""
    return [] if stated is None else stated if isinstance(stated, list) else [stated]


def stored_config(tokenizer: Any, name: str) -> dict[str, Any]:
    """A JSON file in the tokenizer's folder; empty if there is none."""
    path = Path(tokenizer.name_or_path) / name
    return json.loads(path.read_bytes()) if tokenizer.name_or_path and path.is_file() else {}


def media_placeholders(tokenizer: Any) -> dict[int, str]:
    """The ids in whose place a multimodal model expects an image, audio or a video, each with which of those."""
    stated = stored_config(tokenizer, "config.json").items()
    return {
        value: _MEDIA[match[1]]
        for key, value in stated
        if (match := _PLACEHOLDER.fullmatch(key)) and isinstance(value, int)
    }
