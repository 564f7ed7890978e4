"""Which chat template is in force, and the defaults of its arguments."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.readers.text import open_text
from loftshard.data.rows import MAX_CHARACTERS
from loftshard.data.settings import NO_TEMPLATE, RecordSettings

DEFAULT, TOOL_USE = "default", "tool_use"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def templates_in_force(tokenizer: Any, settings: RecordSettings, images: bool = False) -> dict[str, str]:
    """By name: the one given, else the tokenizer's, else those of a multimodal model's processor.

    A chat with `images` is served through the processor, so for that one the processor's come first.
    """
    if settings.chat_template is not None:
        found = given_template(settings)
    elif images:
        found = processor_template(Path(tokenizer.name_or_path)) or tokenizer.chat_template
    else:
        found = tokenizer.chat_template or processor_template(Path(tokenizer.name_or_path))
    return {name: text for name, text in _by_name(found).items() if text}


def given_template(settings: RecordSettings) -> str | None:
    """The text of the file that --chat-template names: Jinja, or JSON with the key `chat_template`."""
    if settings.chat_template in (None, NO_TEMPLATE):
        return None
    path = Path(settings.chat_template or "").expanduser()
    if not path.is_file():
        raise UserError(
            f"--chat-template {path}: no such file. Give a file that holds a Jinja template, or `none`."
        )
    text = _read(path)
    if not isinstance(text, str) or "messages" not in text:
        raise UserError(
            f"--chat-template {path} holds no chat template. Give a Jinja template over `messages`."
        )
    return text


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """The template, in which `arguments` hold unless its caller gives others."""
    lines = (
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in arguments.items()
    )
    return "".join(lines) + template


def processor_template(folder: Path) -> Any:
    paths = [folder / name for name in _PROCESSOR_FILES] if folder != Path() else []
    return next(filter(None, (_read(path) for path in paths if path.is_file())), None)


def _read(path: Path) -> Any:
    with open_text(path, str(path), None) as file:
        text = file.read(MAX_CHARACTERS)
    try:
        return json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _by_name(found: Any) -> dict[str, Any]:
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {DEFAULT: found}
    for name, text in named.items():  # A name becomes a file's in an export.
        if not (re.fullmatch(r"\w[\w .-]{0,99}", str(name)) and isinstance(text, str | None)):
            raise UserError(
                f"The model's chat template {name!r} needs a plain name and a text. Mend it in the model's "
                "tokenizer_config.json or chat_template.json."
            )
    return named
