"""Give a record its images, from a column or from the parts of its messages.

A message with images has them under `IMAGES`, and an `IMAGE_MARK` in its text at the place of each.
"""

import base64
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from loftshard.base.errors import UserError
from loftshard.data.images.image import Image
from loftshard.data.record import IMAGE_MARK, IMAGES, Chat, Pair, Preference, Record, Unlearned, record_images
from loftshard.data.schema import media
from loftshard.data.schema.cells import cell_list

PLACEHOLDER = "<image>"  # LLaVA's, LLaMA-Factory's and ms-swift's
_AT_AN_EDGE = re.compile(f"^{PLACEHOLDER}|{PLACEHOLDER} *$", re.MULTILINE)
# Where TRL, OpenAI, Anthropic, Axolotl and `datasets` keep an image, in a part or in an object within it.
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "data", "source", "value")
_MAIN_COLUMNS = ("decoded_image", "images", "image")
_ORIGIN_COLUMN = re.compile(r"image_(url|path|file|filepath|filename)s?")
_UNREAD_COLUMN = re.compile(r"(chosen|rejected)_.*|.*\d")
# Columns that hold an image only if their values say so. `file_name` is that of a Hugging Face image folder.
_LOOSE_NAMES = (
    "file_name",
    "filename",
    "file_path",
    "path",
    "picture",
    "photo",
    "screenshot",
    "figure",
    "chart",
)
LOOSE_COLUMNS = frozenset(name + ending for name in _LOOSE_NAMES for ending in ("", "s", "_path"))
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^\s,]*,", re.IGNORECASE)
# The starts of PNG, JPEG, GIF, WebP and BMP in Base64, with too much after them for a path.
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR|Qk)[A-Za-z0-9+/=\s]{40,}")


def source_in(value: Any) -> Any:
    """The path, URL or bytes in a part or a cell. None for a part that only marks an image's place."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _SOURCE_KEYS if value.get(key)), None)
    return value


def listed_images(cells: Mapping[str, Any], columns: Mapping[str, str], where: str) -> list[Any]:
    """The items of a row's image column. `columns` has the names of those that hold any, by their plain names."""
    main = next((plain for plain in _MAIN_COLUMNS if plain in columns), next(iter(columns)))
    for plain, name in columns.items():
        is_origin = _ORIGIN_COLUMN.fullmatch(plain) or (plain, main) == ("image", "decoded_image")
        if _UNREAD_COLUMN.fullmatch(plain) or (plain != main and not is_origin):
            raise UserError(
                f"{where}: `{name}` holds an image, but only one column of images is read, and it serves every "
                "answer of the record. Put them all, in order, in a list called `images`."
            )
    value = cells[columns[main]]
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'{]""", value):
        value = cell_list(value, columns[main], where)
    return value if isinstance(value, list) else [value]


def with_images(record: Record, listed: Sequence[Any], folder: Path | None) -> Record:
    """`listed` are the items of the row's image column. A path is relative to `folder`, and refused without one."""
    if isinstance(record, Preference):
        sides = [with_images(side, listed, folder) for side in (record.chosen, record.rejected)]
        return Preference(*sides, record.where)  # type: ignore[arg-type, call-arg]
    if isinstance(record, Unlearned) or not (listed or (isinstance(record, Chat) and record.images)):
        return record
    chat, where = record.as_chat() if isinstance(record, Pair) else record, record.where
    if not isinstance(chat, Chat):
        raise UserError(
            f"{where}: this record holds an image beside plain text, and an image can only be part of a prompt. "
            "Write it as `messages`, or as a `prompt` and a `completion`."
        )
    messages = [dict(message) for message in chat.messages]
    given = [source for message in messages for source in message.get(IMAGES, ())]
    if not given:
        mark_places(messages, len(listed), where)
    elif (places := given.count(None)) != len(listed):
        raise mismatch(where, places, len(listed))
    waiting = iter(listed)
    for number, message in enumerate(messages, start=1):
        if IMAGES not in message:
            continue
        if message["role"] == "assistant":
            raise UserError(
                f"{where}, message {number}: an answer holds an image, and a model can only learn to write text. "
                "Move it to the user's message."
            )
        sources = [source_in(next(waiting)) if each is None else each for each in message[IMAGES]]
        message[IMAGES] = tuple(Image(_located(each, folder, where), where) for each in sources)
    return replace(chat, messages=tuple(messages))


def without_embedded(cell: Any) -> Any:
    """A cell with None in the place of each image that it holds itself. Paths stay."""
    if isinstance(cell, Mapping):
        return {key: without_embedded(value) for key, value in cell.items()}
    if isinstance(cell, list):
        return list(map(without_embedded, cell))
    return None if isinstance(cell, bytes) or (isinstance(cell, str) and _is_base64(cell)) else cell


def loose_sources(column: str, cell: Any) -> list[Any]:
    """Of a cell of `LOOSE_COLUMNS`, if each of its items is an image or is named like one's file."""
    if column not in LOOSE_COLUMNS:
        return []
    sources = list(map(source_in, cell if isinstance(cell, list) else [cell]))
    are_images = (
        isinstance(each, bytes)
        or (isinstance(each, str) and (each.lower().endswith(_SUFFIXES) or each.startswith("data:image/")))
        for each in sources
    )
    return sources if all(are_images) else []


class LooseImages:
    """Reads `LOOSE_COLUMNS`. One whose files are not there only says where a text came from."""

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._first: dict[tuple[str, bool], str] = {}  # by column, and whether its image is there

    def held(
        self, record: Record, columns: Mapping[str, str], cells: Mapping[str, Any], folder: Path | None
    ) -> dict[str, str]:
        """Those of `columns`, by their plain names, that hold the images of a record which has none of its own."""
        if not isinstance(record, Pair | Chat | Preference) or any(record_images(record)):
            return {}
        held = {}
        for plain, name in columns.items():
            if not (sources := loose_sources(plain, cells[name])):
                continue
            is_there = any(_is_there(each, folder) for each in sources)
            self._first.setdefault((name, is_there), record.where)
            if (name, not is_there) in self._first:
                raise UserError(
                    f"{self._first[name, False]}: the image in `{name}` is not there, though other records' are. "
                    "Check its path, which is relative to the data file."
                )
            if is_there:
                held[plain] = name
                self._report(
                    record.where, f"`{name}` is read as the prompt's image. If it is none, rename it."
                )
            else:
                self._report(record.where, f"`{name}` names images that are not there, so it is not used.")
        return held


def _is_there(source: str | bytes, folder: Path | None) -> bool:
    if isinstance(source, bytes) or _is_base64(source):
        return True
    return folder is not None and os.path.isfile(folder / os.path.expanduser(source))


class LostImages:
    """Tells a `PLACEHOLDER` whose image is lost from text that mentions one, as a question about SVG may.

    It takes two of three signs: other records have images, this one has an empty column for them, or the
    placeholder opens or ends a line.
    """

    def __init__(self) -> None:
        self._has_images = False
        self._suspect = ""  # the first record with one sign

    def check(self, record: Record, has_column: bool) -> None:
        signs = 0
        if record_images(record):
            self._has_images = True
        elif PLACEHOLDER in (asked := _asked(record)):
            signs = has_column + bool(_AT_AN_EDGE.search(asked))
        if signs > 1 or (signs and not self._suspect):
            self._suspect = record.where
        if self._suspect and (self._has_images or signs > 1):
            raise UserError(
                f"{self._suspect}: the record has a placeholder for an image, but no image to fill it. Give one in "
                f"`images`. If {PLACEHOLDER} is only text, put it in quotes, and leave that column out or null."
            )


def _asked(record: Record) -> str:
    if isinstance(record, Preference):
        return _asked(record.chosen)
    if isinstance(record, Chat):
        return "\n".join(each["content"] for each in record.messages if each["role"] == "user")
    return record.prompt if isinstance(record, Pair) else ""


def mismatch(where: str, places: int, images: int) -> UserError:
    return UserError(
        f"{where}: the record has {places} placeholder(s) for an image, but {images} image(s) to fill them. Give "
        f"one item in `images` for each {PLACEHOLDER}, or for each part of the type `image` that holds none."
    )


def mark_places(messages: list[dict[str, Any]], count: int, where: str) -> None:
    """At each `PLACEHOLDER`. With none, the images open the user's first message, as in TRL and ms-swift."""
    fed = [message for message in messages if message["role"] != "assistant"]
    if sum(each["content"].count(PLACEHOLDER) for each in fed) == count:
        messages = fed  # So an answer only mentions it.
    marked = [message for message in messages if PLACEHOLDER in message["content"]]
    places = sum(each["content"].count(PLACEHOLDER) + len(each.get(IMAGES, ())) for each in messages)
    if places and (places != count or not marked):
        raise mismatch(where, places, count)
    for message in marked:
        pieces = message["content"].replace(IMAGE_MARK, "").split(PLACEHOLDER)
        message.update({"content": IMAGE_MARK.join(pieces), IMAGES: [None] * (len(pieces) - 1)})
    if not marked:
        if (first := next((each for each in messages if each["role"] == "user"), None)) is None:
            raise UserError(
                f"{where}: the record holds an image, but no message of the user for it. Add one."
            )
        text = first["content"].replace(IMAGE_MARK, "")
        first.update({"content": IMAGE_MARK * count + text, IMAGES: [None] * count})


def _is_base64(text: str) -> bool:
    return bool(_DATA_URL.match(text) or _BASE64.fullmatch(text))


def _located(source: Any, folder: Path | None, where: str) -> Path | bytes:
    if isinstance(source, bytes):
        return source
    if not (isinstance(source, str) and media.holds_any(source)):
        raise UserError(f"{where}: one of the images is neither a path, a `data:` URL nor bytes. Mend it.")
    if _is_base64(source):
        try:
            return base64.b64decode("".join(source.rpartition(",")[2].split()), validate=True)
        except ValueError:
            raise UserError(
                f"{where}: an image's `data:` URL is not valid Base64. Encode it again."
            ) from None
    if source.startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    elif _URL.match(source):
        raise UserError(
            f"{where}: the image {source[:200]} is a URL, and nothing is fetched. Download it, and give its path."
        )
    if folder is None:
        raise UserError(
            f"{where}: the image {source[:200]} is a file, and a data set on the hub may not name files here. "
            "Download the data set with `hf download`, and give its folder."
        )
    return folder / os.path.expanduser(source)
