"""Load a folder's tokenizer."""

from pathlib import Path
from typing import Any

from prep.errors import UserError, first_line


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
