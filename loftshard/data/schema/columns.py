"""Recognise what a row's columns mean, and whether it is to be learned."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Chat, Record, Unlearned
from loftshard.data.schema import images, marks, media
from loftshard.data.schema.cells import is_missing
from loftshard.data.schema.layouts import (
    ALPACA,
    CHATS,
    PAIRS,
    PREFERENCE_COLUMNS,
    SEGMENTS,
    TARGETS,
    TEXT,
    Layout,
    LayoutError,
    in_version_1,
    listed,
    plain_name,
    preference_columns,
)
from loftshard.data.schema.messages import is_turn
from loftshard.data.schema.records import RowReader
from loftshard.data.settings import RecordSettings

_FLAGS = "--text-column, --messages-column, or --prompt-column and --completion-column"
# Records whose keys are data, such as ids, would otherwise give a note each.
_MOST_UNUSED_NOTES = 20


class Columns:
    """The layouts that the settings allow. Each row is matched alone, so a file may mix them.

    `report` takes the notes for the user on what is skipped.
    """

    _first_fit_serves = False  # of several layouts that fit a row; or else the row is ambiguous

    def __init__(
        self, settings: RecordSettings, report: Callable[[str], None], to_learn: bool = True
    ) -> None:
        self.report, self._in_version_1 = report, settings.as_in_version_1
        self._refuses_doubts = to_learn and not settings.as_in_version_1
        self._reported_unused: set[str] = set()
        self._unused_notes = 0
        self._mapped = settings.maps_columns
        self._reported: set[str] = set()
        self._verdicts = marks.Verdicts()
        self.folder: Path | None = None
        self._loose_images = images.LooseImages(self._report_once)
        self._lost_images = None if settings.is_accepted else images.LostImages()
        self.chat_column = settings.messages_column or "messages"
        self._layouts: tuple[Layout, ...] = (*CHATS, *PAIRS, TEXT, SEGMENTS)
        if settings.text_column:
            self._layouts = (replace(TEXT, text=settings.text_column),)
        elif settings.messages_column:
            self._layouts = (Layout(messages=settings.messages_column),)
        elif settings.prompt_column and settings.completion_column:
            self._layouts = (Layout(prompt=settings.prompt_column, completion=settings.completion_column),)
        elif settings.prompt_column:
            answers = dict.fromkeys(pair.completion for pair in PAIRS)
            self._layouts = tuple(Layout(prompt=settings.prompt_column, completion=name) for name in answers)
        elif settings.completion_column:
            prompts = {pair.prompt: pair for pair in PAIRS}.values()
            self._layouts = tuple(replace(pair, completion=settings.completion_column) for pair in prompts)
        self._matches = functools.lru_cache(maxsize=256)(self._match)
        self._signals = functools.lru_cache(maxsize=256)(_signals)

    def recognises(self, names: Iterable[str]) -> bool:
        present = set(map(plain_name, names))
        return any(present.issuperset(map(plain_name, layout.required)) for layout in self._layouts)

    def is_message(self, item: Any) -> bool:
        return is_turn(item)

    def required(self, names: Sequence[str], where: str) -> Sequence[str]:
        return self.layout(names, where).required

    def useful(self, names: Sequence[str], where: str) -> list[str]:
        """Those of a table's columns that are worth reading."""
        if not self.recognises(names):
            raise self.unknown(names, where)
        wanted = {plain_name(name) for layout in self._layouts for name in layout.required + layout.optional}
        signals = self._signals(tuple(names))
        useful = [name for name in names if plain_name(name) in wanted or name in signals]
        if len(set(useful)) < len(useful):
            raise UserError(f"{where}: two of the columns {listed(useful)} have one name. Rename one.")
        self._report_unused(names, [name for name in useful if plain_name(name) in wanted], where, useful)
        return useful

    def unknown(self, names: Sequence[str], where: str) -> UserError:
        signals = self._signals(tuple(names))
        if not self._mapped and (pair := preference_columns(names)):
            return _preference_refusal(pair, where)
        unread = [name for name, plain in signals.items() if plain in media.COLUMNS and not self._mapped]
        if held := [name for name in unread if media.kind_of(signals[name]) != media.IMAGE]:
            return media.refusal(where, f"`{held[0]}`", signals[held[0]])
        found = f"the columns are {listed(names)}" if names else "the record is empty"
        if self._mapped:
            wanted = " or ".join(" with ".join(f"`{n}`" for n in each.required) for each in self._layouts)
            return LayoutError(
                f"{where}: expected {wanted}, but {found}. Check the names in the column flags."
            )
        return LayoutError(
            f"{where}: {found}, but expected `text`, `prompt` and `completion`, `question` and `answer`, "
            f"`instruction` and `output`, `messages` or `conversations`. Name your own with {_FLAGS}."
        )

    def layout(self, names: Sequence[str], where: str, cells: Mapping[str, Any] | None = None) -> Layout:
        """The one layout that fits, with the names spelled as the file spells them."""
        try:
            found = self._matches(tuple(names))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not found:
            raise self.unknown(names, where)
        layout = self._choose(found, where, cells)
        held = names if cells is None else [name for name in names if not is_missing(cells[name])]
        read = [
            name
            for name, plain in self._signals(tuple(names)).items()
            if plain not in (*TARGETS, *marks.VERDICTS, *images.LOOSE_COLUMNS)
            or (cells and not layout.text and images.loose_sources(plain, cells[name]))
            or (cells and plain == marks.LABEL and marks.rejects_record(plain, cells[name]))
        ]
        self._report_unused(held, layout.required + layout.optional, where, read)
        return layout

    def _choose(self, found: list[Layout], where: str, cells: Mapping[str, Any] | None) -> Layout:
        if len(found) > 1 and cells is not None:
            # Data sets that were joined have every column, with nulls in those that a row does not use.
            filled = [each for each in found if not any(is_missing(cells[n]) for n in each.required)]
            found = filled or found[:1]
        if len(found) > 1 and not self._first_fit_serves:
            choices = " or ".join(" with ".join(f"`{name}`" for name in each.required) for each in found)
            raise UserError(f"{where}: it is ambiguous whether to learn {choices}. Choose with {_FLAGS}.")
        return found[0]

    def _report_unused(
        self, names: Sequence[str], used: Sequence[str], where: str, read: Sequence[str] = ()
    ) -> None:
        """Once for each: a column that was left out may be one that the user meant to train on."""
        unused = [
            n for n in names if n.strip() and n not in (*used, *read) and n not in self._reported_unused
        ]
        if unused and self._unused_notes < _MOST_UNUSED_NOTES:
            self._reported_unused.update(unused)
            self._unused_notes += 1
            self.report(f"{where}: using {listed(used)}, and not {listed(unused)}.")

    def _match(self, names: tuple[str, ...]) -> list[Layout]:
        def spelled(wanted: str | None) -> str | None:
            same = [name for name in names if wanted and plain_name(name) == plain_name(wanted)]
            if len(same) > 1 and not (self._mapped and same.count(wanted or "") == 1):
                raise UserError(f"the columns {listed(same)} have the same name. Rename all but one.")
            return wanted if len(same) > 1 else next(iter(same), None)

        present = set(map(plain_name, names))
        fitting = [each for each in self._layouts if present.issuperset(map(plain_name, each.required))]
        # The original Alpaca's `text` only repeats its other columns.
        if ALPACA in fitting and TEXT in fitting:
            fitting.remove(TEXT)
        if SEGMENTS in fitting[1:]:  # Transcripts have their `text`, and `segments` of it.
            fitting.remove(SEGMENTS)
        return [_spelled(in_version_1(each) if self._in_version_1 else each, spelled) for each in fitting]

    def record(self, where: str, cells: Mapping[str, Any]) -> Record:
        layout = self.layout(tuple(cells), where, cells)
        signals = {
            plain: name
            for name, plain in self._signals(tuple(cells)).items()
            if name not in layout.required and not is_missing(cells[name])
        }
        held = {
            plain: name
            for plain, name in signals.items()
            if plain in media.COLUMNS and media.holds_any(cells[name])
        }
        for plain, name in held.items():
            if media.kind_of(plain) != media.IMAGE:
                raise media.refusal(where, f"`{name}`", plain)
        record = self._record(layout, where, cells)
        if not (held or self._in_version_1):
            held = self._loose_images.held(record, signals, cells, self.folder)
        listed = images.listed_images(cells, held, where) if held else []
        record = images.with_images(record, listed, self.folder)
        if self._lost_images:
            self._lost_images.check(record, "images" in signals or "image" in signals)
        if signals and self._refuses_doubts:
            self._check_answer(record, layout, where, cells)
        for plain, name in signals.items():
            is_mark = plain in marks.RECORD_KEYS and not (layout.text and plain == marks.LABEL)
            if is_mark and marks.rejects_record(plain, cells[name]):
                self._report_once(
                    where,
                    f"`{name}` marks this record as not to be learned, so it is dropped, like any other such.",
                )
                return Unlearned(where)
        return record

    def finish(self) -> None:
        """Called after the last row, for what only the whole source shows."""
        self._verdicts.check()

    def _check_answer(self, record: Record, layout: Layout, where: str, cells: Mapping[str, Any]) -> None:
        """Refuse a row whose other columns say that its answer is not the one to learn."""
        for name, plain in self._signals(tuple(cells)).items():
            if name in layout.required or is_missing(cells[name]) or cells[name] == "":
                continue
            if plain in TARGETS and layout.text and not self._mapped:
                raise UserError(
                    f"{where}: `{name}` beside `{layout.text}` looks like its answer. To learn that answer, give "
                    f"`--prompt-column {layout.text} --completion-column {name}`. To learn the text alone, give "
                    f"`--text-column {layout.text}`."
                )
            if plain in marks.VERDICTS and not layout.text and (plain == marks.LABEL or not layout.rejected):
                self._verdicts.add(name, plain, cells[name], where)
        if not layout.rejected and (pair := preference_columns(cells)):
            if isinstance(record, Chat) and record.messages and record.messages[-1]["role"] != "assistant":
                raise _preference_refusal(pair, where)
            self._report_once(
                where,
                f"this is preference data ({listed(pair)}). Supervised fine-tuning learns from "
                f"{listed(layout.required)} alone, and --objective dpo from the pairs.",
            )

    def _report_once(self, where: str, note: str) -> None:
        if note not in self._reported:
            self._reported.add(note)
            self.report(f"{where}: {note}")

    def _record(self, layout: Layout, where: str, cells: Mapping[str, Any]) -> Record:
        record = RowReader(layout, where, cells, self._report_once).record()
        if self._refuses_doubts and isinstance(record, Chat):
            for index in record.learned:
                marks.check_no_unknown_mark(record.messages[index], f"{where}, message {index + 1}")
        return record


def _spelled(layout: Layout, spelled: Callable[[str | None], str | None]) -> Layout:
    """The layout in a file's own names, without the optional columns that the file lacks or that play another part."""
    required = set(map(plain_name, layout.required))
    parts: dict[str, Any] = {}
    for part, names in asdict(layout).items():
        if part in ("inputs", "sources", "histories", "systems", "tools"):
            parts[part] = tuple(filter(None, (spelled(name) for name in names if name not in required)))
        else:
            parts[part] = tuple(map(spelled, names)) if part == "prompt" else spelled(names)
    return Layout(**parts)


def _preference_refusal(columns: Sequence[str], where: str) -> LayoutError:
    chosen = "chosen" if "rejected" in plain_name(columns[0]) else columns[0]
    return LayoutError(
        f"{where}: this is preference data ({listed(columns)}), and supervised fine-tuning learns from one answer. "
        f"To learn from the pairs, give --objective dpo. To learn the chosen ones, give `--prompt-column NAME "
        f"--completion-column {chosen}`, or `--messages-column {chosen}` if that holds the whole chat."
    )


def _signals(names: tuple[str, ...]) -> dict[str, str]:
    """The columns that are not learned but decide whether a record is, with their plain names."""
    known = (
        *marks.RECORD_KEYS,
        *marks.VERDICTS,
        *media.COLUMNS,
        *images.LOOSE_COLUMNS,
        *PREFERENCE_COLUMNS,
        *TARGETS,
    )
    return {name: plain_name(name) for name in names if plain_name(name) in known}
