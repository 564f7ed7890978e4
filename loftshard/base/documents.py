"""Files that hold one JSON object or one TOML table: configs, manifests, records and settings files."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loftshard.base.errors import FormatError


def read_json(path: Path, remedy: str = "Download or copy it again.") -> dict[str, Any]:
    return _read(path, json.loads, "JSON", remedy)


def read_toml(path: Path) -> dict[str, Any]:
    return _read(
        path, lambda raw: tomllib.loads(raw.decode("utf-8-sig")), "UTF-8 TOML", "Fix it and run again."
    )


def _read(path: Path, parse: Callable[[bytes], Any], language: str, remedy: str) -> dict[str, Any]:
    try:
        document = parse(path.read_bytes())
    except FileNotFoundError:
        raise FormatError(f"{path} does not exist. Check the path.") from None
    except ValueError as error:
        raise FormatError(f"{path} is damaged, or not valid {language} ({error}). {remedy}") from None
    except RecursionError:
        raise FormatError(f"{path} is nested too deeply. {remedy}") from None
    if not isinstance(document, dict):
        raise FormatError(f"{path} is not a JSON object. {remedy}")
    return document


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
