"""Exact match of an answer against a reference.

Spacing and a <think> block do not count. A reference that marks its final answer, with GSM8K's `####` or with
`\\boxed{}`, is a worked solution that no model would repeat word for word: there only the final answers count.
"""

import re
from decimal import Decimal

_NUMBER = r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_MARKED_NUMBER = re.compile(rf"#### *({_NUMBER})\.? *$", re.MULTILINE)
_MARKED_LAST_LINE = re.compile(r"(?<!#)#### *([^#\s].*)\Z")
_BOXED = "\\boxed{"


def is_match(answer: str, reference: str) -> bool:
    answer, reference = (text.rpartition("</think>")[2].strip() for text in (answer, reference))
    final = _marked(reference)
    if final is None:
        return answer.split() == reference.split()
    expected = _value(final)
    given = _marked(answer)
    if isinstance(expected, Decimal):
        # A model that was not tuned on these marks nothing, or runs on into another problem after its first mark.
        if first := _MARKED_NUMBER.search(answer):
            given = first[1]
        elif given is None or not isinstance(_value(given), Decimal):
            numbers = re.findall(_NUMBER, given or answer)
            given = numbers[-1] if numbers and (given is None or len(numbers) == 1) else None
    return _value(answer if given is None else given) == expected


def _marked(text: str) -> str | None:
    if line := _MARKED_LAST_LINE.search(text):
        return line[1]
    _, found, rest = text.rpartition(_BOXED)
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return None


def _value(final: str) -> Decimal | str:
    """`$1,000.00` and `1000` are one number."""
    text = "".join(final.replace("\\$", "$").split()).removesuffix(".")
    return Decimal(re.sub(r"[$,]", "", text)) if re.fullmatch(_NUMBER, text) else text
