"""`train data`: what training would see of a file."""

import itertools
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np

from loftshard.base.console import note, printable
from loftshard.base.errors import UserError
from loftshard.data.record import Tokens, images_in
from loftshard.data.schema.layouts import listed
from loftshard.data.settings import USUAL_SEQ_LEN, DataSettings
from loftshard.data.sources import JoinedData, training_sources
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.store import TokenizedData
from loftshard.data.tokenize.tasks import TokenizedTasks
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.hf.detokenize import detokenize
from train.data.order import USUAL_ROWS, Order
from train.data.packing import plan_rows
from train.data.prefixes import Branches

_OPEN, _CLOSE = "[[", "]]"
_SHOWN_CHARACTERS, _SHOWN_SEQUENCES = 600, 8
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def show_data(
    sources: str | Sequence[str], tokenizer_folder: Path, settings: DataSettings, as_json: bool
) -> None:
    sources = [sources] if isinstance(sources, str) else sources
    data = training_sources(sources, (), None, 0, settings)[0].tokenize(tokenizer_folder, settings)
    if isinstance(data, TokenizedTasks):
        _show_tasks(data, tokenizer_folder, settings, as_json)
        return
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
        click.echo(printable(f"{name}: {part.counts.summary()}"))
    click.echo(f"Tokens in {'both sides of a pair' if data.counts.pairs else 'an example'}: {lengths}")
    if data.counts.truncated or data.counts.dropped_long_prompt:
        click.echo(
            f"The longest record has {data.counts.longest_record:,} tokens: raise --seq-len to keep more."
        )
    if settings.packing:
        click.echo(
            f"Packed sequences of {_row_len(data, settings):,} tokens: {report['sequences']:,}, "
            f"with {report['packing_waste']:.1%} unused"
        )
    if saving := report["shared_prefix_saving"]:
        click.echo(f"Shared prefixes save up to {saving:.0%} of the tokens, at --batch-size {USUAL_ROWS}")
    tokenizer = load_tokenizer(tokenizer_folder, settings.trust_remote_code)
    with suppress(UserError):  # Data that does not need the chat template does not need it to work.
        encoder = Encoder(tokenizer, settings, lambda _: None)
        stops = [*tokenizer.convert_ids_to_tokens(encoder.stop_ids), *filter(None, [encoder.stop_text])]
        click.echo(f"Generation stops at: {_shortened(' '.join(stops))}")
    titles = ("first pair's chosen answer", "rejected answer") if data.counts.pairs else ("first example",)
    first = data.example(0)
    for title, sequences in zip(titles, (first.sequences, first.rejected), strict=False):
        several = f" in {len(sequences):,} sequences" if sequences[1:] else ""
        click.echo(f"\nThe {title}{several}, with its supervised tokens between {_OPEN} and {_CLOSE}:\n")
        shown = [_shown(each, tokenizer) for each in sequences[:_SHOWN_SEQUENCES]]
        click.echo("\n\n".join(shown + ["..."] * (len(sequences) > len(shown))))


def _show_tasks(data: TokenizedTasks, tokenizer_folder: Path, settings: DataSettings, as_json: bool) -> None:
    counts, lengths = data.counts, _percentiles(data.prompt_lengths)
    if as_json:
        sizes = {"examples": counts.examples, "records": counts.records, "dropped": counts.dropped}
        click.echo(json.dumps(sizes | {"lengths": lengths, "columns": data.columns}))
        return
    tokenizer, reference = (
        load_tokenizer(tokenizer_folder, settings.trust_remote_code),
        data.tasks[0].reference,
    )
    click.echo(
        printable(f"{data.description('Data')}\nColumns for the rewards: {listed(data.columns) or 'none'}")
    )
    click.echo(f"\nThe first prompt:\n\n{_shown(data.completed(0, np.empty(0, np.int64)), tokenizer)}")
    if reference:
        click.echo(f"\nIts answer, for --reward exact:\n\n{_shortened(reference)}")


def _percentiles(lengths: np.ndarray) -> dict[str, int]:
    found = np.percentile(lengths, list(_PERCENTILES.values()), method="nearest")
    return dict(zip(_PERCENTILES, map(int, found), strict=True))


def _packed_len(data: TokenizedData, settings: DataSettings) -> int:
    return settings.seq_len or min(USUAL_SEQ_LEN, data.counts.seq_len)


def _row_len(data: TokenizedData, settings: DataSettings) -> int:
    return settings.kind.sequences * _packed_len(data, settings)


def _prefix_saving(data: TokenizedData, settings: DataSettings) -> float:
    if not (settings.share_prefixes and len(data)):
        return 0.0
    order = Order(
        data, seq_len=_packed_len(data, settings), batch_size=USUAL_ROWS, packing=settings.packing, seed=0
    )
    tokens = saved = 0
    for rows in map(order.rows, order.surveyed()):
        branches = Branches(data, np.concatenate(rows), sys.maxsize)
        trees = branches.divided(branches.tokens, 1, [branches.tokens])
        tokens, saved = tokens + branches.tokens, saved + (branches.tokens - trees.computed if trees else 0)
    return saved / tokens


def _report(data: TokenizedData, settings: DataSettings) -> dict[str, Any]:
    counts = data.counts
    lengths, row_len = data.lengths[data.epoch(0)], _row_len(data, settings)
    slots, sizes = np.minimum(data.slot_lengths, row_len), np.minimum(lengths, row_len)
    sequences = plan_rows(slots, row_len).rows if settings.packing else len(lengths)
    return {
        "examples": counts.examples,
        **({"pairs": counts.pairs} if settings.reads_pairs else {}),
        **({"images": counts.images} if counts.images else {}),
        "tokens": counts.tokens,
        "supervised_tokens": counts.supervised_tokens,
        "truncated": counts.truncated,
        "dropped": counts.dropped,
        "records": counts.records,
        "split": counts.split,
        "split_chats": counts.split_chats,
        "omitted_messages": counts.omitted_messages,
        "lengths": _percentiles(data.lengths),
        "sequences": sequences,
        "packing_waste": 1 - int(sizes.sum()) / (sequences * row_len) if settings.packing else None,
        "shared_prefix_saving": _prefix_saving(data, settings),
    }


def _shown(sequence: Tokens, tokenizer: Any) -> str:
    pieces, done = [], 0
    for start, end, _ in images_in(sequence):
        pieces += [_marked(*sequence, done, start, tokenizer), f"<an image of {end - start:,} tokens>"]
        done = end
    return "".join([*pieces, _marked(*sequence, done, len(sequence.ids), tokenizer)])


def _marked(ids: np.ndarray, supervised: np.ndarray, first: int, last: int, tokenizer: Any) -> str:
    def decoded(start: int, end: int) -> str:
        text = detokenize(tokenizer, ids[start:end].tolist())
        return text.rstrip("\ufffd") if end < len(ids) else text

    pieces, edges = [], [first, *(np.flatnonzero(np.diff(supervised[first:last])) + first + 1).tolist(), last]
    for start, end in itertools.pairwise(edges):
        # With a few tokens before it, or a run would lose SentencePiece's leading space, or half a character.
        before, is_label = max(start - 8, 0), supervised[start]
        piece = _shortened(decoded(before, end)[len(decoded(before, start)) :])
        pieces.append(click.style(_OPEN + piece + _CLOSE, fg="green") if is_label else piece)
    return "".join(pieces)


def _shortened(text: str) -> str:
    if len(text) > 2 * _SHOWN_CHARACTERS:
        left_out = len(text) - 2 * _SHOWN_CHARACTERS
        text = (
            f"{text[:_SHOWN_CHARACTERS]} ... ({left_out:,} more characters) ... {text[-_SHOWN_CHARACTERS:]}"
        )
    return printable(text)
