"""Load a folder's tokenizer, and choose the chat template."""

import json
from pathlib import Path
from typing import Any

from prep.data.readers.text import open_text
from prep.data.record import MAX_CHARACTERS
from prep.data.settings import NO_TEMPLATE, RecordSettings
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


def given_template(settings: RecordSettings) -> str | None:
    """The text of the file that --chat-template names: Jinja, or JSON with the key `chat_template`."""
    if settings.chat_template in (None, NO_TEMPLATE):
        return None
    path = Path(settings.chat_template or "").expanduser()
    if not path.is_file():
        raise UserError(
            f"--chat-template {path}: no such file. Give a file that holds a Jinja template, or `none`."
        )
    with open_text(path, str(path), None) as file:
        text = file.read(MAX_CHARACTERS)
    if path.suffix.lower() == ".json":
        try:
            text = json.loads(text)["chat_template"]
        except (ValueError, KeyError, TypeError):
            text = ""
    if not isinstance(text, str) or "messages" not in text:
        raise UserError(
            f"--chat-template {path} holds no chat template. Give a Jinja template over `messages`."
        )
    return text


def chat_template_of(tokenizer: Any, settings: RecordSettings) -> str | None:
    """The template in force: the one given, else the tokenizer's own, or none."""
    if settings.chat_template is not None:
        return given_template(settings)
    own = tokenizer.chat_template
    return (own.get("default") if isinstance(own, dict) else own) or None


def listed_ids(stated: int | list[int] | None) -> list[int]:
    """A config's `eos_token_id`, which may be one id, several or none."""
    return [] if stated is None else stated if isinstance(stated, list) else [stated]
