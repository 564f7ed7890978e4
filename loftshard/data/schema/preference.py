"""Recognise preference data: records with a chosen and a rejected answer."""

from collections.abc import Mapping
from dataclasses import dataclass

from loftshard.base.errors import UserError

# The chosen and the rejected column. With no chosen one, the record's own answer is the chosen.
SPELLINGS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
    ("chosen", None),
    (None, "rejected_response"),
    (None, "rejected_messages"),
    (None, "rejected"),
)
COLUMNS = frozenset(name for pair in SPELLINGS for name in pair if name)


@dataclass(frozen=True)
class PreferenceColumns:
    chosen: str | None
    rejected: str | None

    def __str__(self) -> str:
        return " and ".join(f"`{name}`" for name in (self.chosen, self.rejected) if name)


def columns_of(names: Mapping[str, str]) -> PreferenceColumns | None:
    """`names` maps each column's plain name to the file's spelling of it."""
    for chosen, rejected in SPELLINGS:
        if all(name in names for name in (chosen, rejected) if name):
            return PreferenceColumns(names.get(chosen or ""), names.get(rejected or ""))
    return None


def refusal(columns: PreferenceColumns, where: str) -> UserError:
    chosen = columns.chosen or "chosen"
    return UserError(
        f"{where}: this is preference data ({columns}), and supervised fine-tuning learns from one answer. To learn "
        f"from the pairs, give --objective dpo. To learn the chosen ones, give `--prompt-column NAME "
        f"--completion-column {chosen}`, or `--messages-column {chosen}` if that holds the whole chat."
    )


def note(columns: PreferenceColumns, learned: str) -> str:
    return (
        f"this is preference data ({columns}). Supervised fine-tuning learns from {learned} alone, and "
        "--objective dpo from the pairs."
    )
