"""Names, paths and messages as Markdown that shows them as they are, on one line."""

import re

# An underscore inside a word is not emphasis, and a list or a heading begins only at the start of a line.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]|#$")


def text(value: str) -> str:
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", _MARKUP.sub(r"\\\g<0>", _one_line(value)))


def code(value: str) -> str:
    """A code span, between more backticks than it holds in a row."""
    value = _one_line(value) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", value)), default=0))
    return f"{fence} {value} {fence}" if "`" in value else f"{fence}{value}{fence}"


def _one_line(value: str) -> str:
    """A path need not be valid Unicode."""
    return " ".join(value.split()).encode(errors="backslashreplace").decode()
