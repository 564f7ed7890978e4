"""`train data`: what training would see of a file."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np

from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.data.settings import DataSettings
from loftshard.data.sources import JoinedData, Sources
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.store import TokenizedData
from loftshard.data.tokenize.tokenizer import load_tokenizer
from train.data.packing import plan_rows

_OPEN, _CLOSE = "[[", "]]"
_SHOWN_CHARACTERS = 600
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def show_data(
    sources: str | Sequence[str], tokenizer_folder: Path, settings: DataSettings, as_json: bool
) -> None:
    sources = [sources] if isinstance(sources, str) else sources
    data = Sources(sources).tokenize(tokenizer_folder, settings)
    parts = data.parts if isinstance(data, JoinedData) else ()
    for message in data.notes:
        note(message)
    report = _report(data, settings)
    if parts:
        report["sources"] = [{"source": name, **_report(part, settings)} for name, part in parts]
    if as_json:
        click.echo(json.dumps(report))
        return
    lengths = ", ".join(f"{name} {value:,}" for name, value in report["lengths"].items())
    for name, part in (*parts, ("In total" if parts else sources[0], data)):
        click.echo(f"{name}: {part.counts.summary()}")
    click.echo(f"Tokens in {'both sequences of a pair' if data.counts.pairs else 'an example'}: {lengths}")
    if data.counts.truncated or data.counts.dropped_long_prompt:
        click.echo(
            f"The longest record has {data.counts.longest_record:,} tokens: raise --seq-len to keep more."
        )
    if settings.packing:
        click.echo(
            f"Packed sequences of {settings.row_len:,} tokens: {report['sequences']:,}, "
            f"with {report['packing_waste']:.1%} unused"
        )
    tokenizer = load_tokenizer(tokenizer_folder, settings.trust_remote_code)
    with suppress(UserError):  # Data that does not need the chat template does not need it to work.
        encoder = Encoder(tokenizer, settings, lambda _: None)
        stops = [*tokenizer.convert_ids_to_tokens(encoder.stop_ids), *filter(None, [encoder.stop_text])]
        click.echo(f"Generation stops at: {_printable(' '.join(stops))}")
    titles = ("first pair's chosen answer", "rejected answer") if data.counts.pairs else ("first example",)
    for title, (ids, supervised) in zip(titles, data.sequences(0), strict=True):
        click.echo(f"\nThe {title}, with its supervised tokens between {_OPEN} and {_CLOSE}:\n")
        click.echo(_marked(ids, supervised, tokenizer))


def _report(data: TokenizedData, settings: DataSettings) -> dict[str, Any]:
    counts = data.counts
    lengths = np.percentile(data.lengths, list(_PERCENTILES.values()), method="nearest")
    sequences = plan_rows(data.lengths, settings.row_len).rows if settings.packing else len(data)
    return {
        "examples": counts.examples,
        **({"pairs": counts.pairs} if settings.reads_pairs else {}),
        "tokens": counts.tokens,
        "supervised_tokens": counts.supervised_tokens,
        "truncated": counts.truncated,
        "dropped": counts.dropped,
        "records": counts.records,
        "split": counts.split,
        "omitted_messages": counts.omitted_messages,
        "lengths": dict(zip(_PERCENTILES, map(int, lengths), strict=True)),
        "sequences": sequences,
        "packing_waste": 1 - counts.tokens / (sequences * settings.row_len) if settings.packing else None,
    }


def _marked(ids: np.ndarray, supervised: np.ndarray, tokenizer: Any) -> str:
    pieces, shown, end = [], "", 0
    for is_label, run in itertools.groupby(supervised):
        end += len(list(run))
        # Decoded from the start: on its own, a run would lose SentencePiece's leading space.
        text = tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd") if end < len(ids) else text
        piece, shown = _printable(text[len(shown) :]), text
        pieces.append(click.style(_OPEN + piece + _CLOSE, fg="green") if is_label else piece)
    return "".join(pieces)


def _printable(text: str) -> str:
    """Shortened, and with no control character that a terminal would act on."""
    if len(text) > 2 * _SHOWN_CHARACTERS:
        left_out = len(text) - 2 * _SHOWN_CHARACTERS
        text = (
            f"{text[:_SHOWN_CHARACTERS]} ... ({left_out:,} more characters) ... {text[-_SHOWN_CHARACTERS:]}"
        )
    controls = [code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"]
    return text.translate({code: f"\\x{code:02x}" for code in controls})
