"""The windows of tokens that calibration runs: from the user's data, or synthetic."""

import itertools
import json
import random
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.data.chat.labels import UnservableError
from loftshard.data.chat.render import TemplateRefusalError
from loftshard.data.read import holds_pairs, read_records
from loftshard.data.record import Chat, Record, Task, Tokens, images_in, record_images, sequence_of
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.activations import Calibration
from loftshard.quantize.calibration.images import ImageRecord, image_batches, without_images
from loftshard.quantize.calibration.layerwise import LayerwiseModel
from loftshard.quantize.settings import NO_CALIBRATION, SYNTHETIC, LoftqSettings

_POOL_RECORDS, _POOL_CHARACTERS = 50_000, 50_000_000  # how much of a data file is read to draw from
_SPAN = 64  # tokens in a synthetic span
_MOST_REPLACED = 0.7  # the largest share of a span that is replaced by random tokens
_ZIPF_OFFSET = 200
PROBE_TOKENS = 2048  # to measure sensitivity on, for mixed precision


class Samples(NamedTuple):
    windows: Tensor  # token ids [windows, length] to calibrate on
    probes: Tensor  # a few more, to measure sensitivity on
    with_images: Sequence[ImageRecord] = ()  # to calibrate on too

    @classmethod
    def received(cls, parts: Sequence[Any]) -> "Samples":
        """From another process, as JSON."""
        return cls(parts[0], parts[1], [ImageRecord(*each) for each in parts[2]])

    @property
    def tokens(self) -> int:
        return self.windows.numel() + sum(len(each.ids) for each in self.with_images)

    def identity(self) -> list[Any]:
        images = [(each.ids, [own.image.digest for own in each.images]) for each in self.with_images]
        return [self.windows.tolist(), self.probes.tolist(), *images]

    def open(
        self, source: SourceModel, settings: LoftqSettings, device: torch.device, error_propagation: bool
    ) -> Calibration:
        """Its model can also run the probes."""
        batches = []
        if self.with_images:
            encoder = Encoder(_tokenizer(source, settings), settings, lambda _: None)
            batches = image_batches(source, encoder, self.with_images, device)
        ids = torch.cat(
            [each.flatten().cpu() for each in (self.windows, self.probes, *(b.ids for b in batches))]
        )
        model = LayerwiseModel(source, ids, device, settings.trust_remote_code)
        return Calibration(model, self.windows, error_propagation, batches)


def calibration_windows(
    source: SourceModel, settings: LoftqSettings, streams: Sequence[Iterable[Record]] = ()
) -> Samples:
    """`streams` are records that the caller reads, in the place of the data that `settings` names."""
    vocabulary, width = source.meta_model.get_input_embeddings().weight.shape
    budget = settings.calibration_tokens or min(max(16 * width, 8192), 65536)
    positions = source.structure.text.max_positions or 2048
    length = min(max(512, min(budget // 32, 2048)), positions, max(budget, 2))
    count, probes = -(-budget // length), -(-min(PROBE_TOKENS, budget) // length)

    tokenizer, with_images = _tokenizer(source, settings), list[ImageRecord]()
    opening = Encoder(tokenizer, settings).opening[: length - 1] if tokenizer else []
    wanted = (count + probes) * (length - len(opening))
    ids: list[int] = []
    if settings.calibration not in (SYNTHETIC, NO_CALIBRATION):
        if tokenizer is None:
            raise UserError(
                f"{source.location.name} has no tokenizer to read {settings.calibration} with. "
                "Put the model's tokenizer files in its folder, or use --calibration synthetic."
            )
        if not streams:
            as_pairs = holds_pairs(settings.calibration, settings)
            streams = [read_records(settings.calibration, settings, as_pairs=as_pairs, to_learn=False)]
        ids, with_images = _from_data(tokenizer, settings, streams, wanted, length, budget // 2)
        count = max(count - sum(len(each.ids) for each in with_images) // length, 1)
        ids = ids[: (wanted := (count + probes) * (length - len(opening)))]
        if len(ids) < count * (length - len(opening)):
            found = len(ids) + sum(len(each.ids) for each in with_images)
            note(
                f"{settings.calibration} has only {found:,} tokens: synthetic ones fill it up to {budget:,}."
            )
    ids += _synthetic(tokenizer, vocabulary, wanted - len(ids), settings.seed)
    windows = torch.tensor(ids).view(count + probes, -1)
    windows = torch.cat([torch.tensor(opening, dtype=torch.long).expand(len(windows), -1), windows], dim=1)
    if windows.max() >= vocabulary:
        raise UserError(
            f"The tokenizer gives the token {windows.max()}, but the model has only {vocabulary} embeddings. "
            "Use the tokenizer that belongs to this model."
        )
    return Samples(windows[:count], windows[count:], with_images)


def _tokenizer(source: SourceModel, settings: LoftqSettings) -> Any:
    if source.added:
        return source.added.tokenizer
    return (
        load_tokenizer(source.location.folder, settings.trust_remote_code)
        if source.location.has_tokenizer
        else None
    )


def _from_data(
    tokenizer: Any,
    settings: LoftqSettings,
    streams: Sequence[Iterable[Record]],
    wanted: int,
    length: int,
    image_tokens: int,
) -> tuple[list[int], list[ImageRecord]]:
    """Records in a seeded random order, encoded as training encodes them.

    Those with images are kept apart, until they have `image_tokens`. Later ones give only their text: an image has
    far more tokens than its question and answer, which would otherwise hardly count.
    """
    pool, characters = [], 0
    # From each in turn, or a large one would fill the pool before the next is reached.
    for record in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*streams))):
        pool.append(record)
        characters += len(repr(record))
        characters += (
            sum(len(each.source) for each in record_images(record) if isinstance(each.source, bytes)) // 8
        )
        if len(pool) == _POOL_RECORDS or characters > _POOL_CHARACTERS:
            break
    random.Random(settings.seed).shuffle(pool)
    encoder, ids = Encoder(tokenizer, settings, strict=False), []
    surplus: list[int] = []  # The tails of long records wait, so that one of them cannot fill every window.
    with_images: list[ImageRecord] = []
    for record in pool:
        if record_images(record) and image_tokens > 0:
            for sequence in filter(images_in, _sequences(encoder, record)[:1]):
                with_images.append(ImageRecord.of(sequence))
                image_tokens -= len(with_images[-1].ids)
            continue
        sequences = _sequences(encoder, without_images(record) if record_images(record) else record)
        encoded = [token for each in sequences for token in each.ids.tolist()]
        ids += encoded[:length]
        surplus += encoded[length : length + wanted - len(surplus)]
        if len(ids) >= wanted:
            break
    if not (ids or with_images):
        raise UserError(
            f"The calibration data {settings.calibration} is empty: no record has text to learn. "
            "Give a file with examples, or use --calibration synthetic."
        )
    return (ids + surplus)[:wanted], with_images


def _sequences(encoder: Encoder, record: Record) -> list[Tokens]:
    """A chat's last sequence has all its turns."""
    if isinstance(record, Task) and not record.reference:
        ids = encoder.encode_prompt(record.prompt)
        return [sequence_of(np.array(ids), np.zeros(len(ids), bool), images_in(ids))]
    try:
        encoded = encoder.encode(record.answered if isinstance(record, Task) else record)
    except UnservableError:
        return []
    return encoded.sequences[-1:] + encoded.rejected[-1:]


def _synthetic(tokenizer: Any, vocabulary: int, wanted: int, seed: int) -> list[int]:
    """The packaged passages, then spans of them with some tokens replaced at random.

    The passages give the statistics of real text, and the random tokens reach the rest of the vocabulary.
    """
    if not wanted:
        return []
    generator = torch.Generator().manual_seed(seed)
    # Tokenizers number their tokens roughly from the most frequent down.
    frequencies = 1 / (
        torch.arange(min(len(tokenizer), vocabulary) if tokenizer else vocabulary) + _ZIPF_OFFSET
    )
    if tokenizer:
        added = [index for index in tokenizer.get_added_vocab().values() if index < len(frequencies)]
        frequencies[added] *= 1e-9  # Many were never trained.
    spans = -(-wanted // _SPAN)
    drawn = torch.multinomial(frequencies, spans * _SPAN, replacement=True, generator=generator).view(
        spans, _SPAN
    )
    text = torch.tensor([index for index in _passages(tokenizer) if index < vocabulary] if tokenizer else [])
    if not len(text):
        return drawn.flatten()[:wanted].tolist()
    starts = torch.randint(len(text), (spans, 1), generator=generator)
    shares = _MOST_REPLACED * torch.rand(spans, 1, generator=generator)
    replaced = torch.rand(spans, _SPAN, generator=generator) < shares
    mixed = torch.where(replaced, drawn, text[(starts + torch.arange(_SPAN)) % len(text)])
    return torch.cat([text[: wanted // 2], mixed.flatten()])[:wanted].tolist()


def _passages(tokenizer: Any) -> list[int]:
    """Model-written samples of many kinds of text: prose, code, mathematics, chat, and a dozen languages."""
    ids = []
    encoder: Encoder | None = Encoder(tokenizer, RecordSettings(), lambda _: None)
    for line in (
        resources.files("loftshard.quantize.calibration")
        .joinpath("synthetic.jsonl")
        .read_bytes()
        .splitlines()
    ):
        passage = json.loads(line)
        text = passage.get("text")
        if text is None:
            text = "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in passage["messages"])
            try:
                text = encoder.chat_text(Chat(tuple(passage["messages"]), ())) if encoder else text
            except TemplateRefusalError:
                pass  # It may take the next, which has no system prompt.
            except UserError:  # There is no template, or none that works.
                encoder = None
        ids += tokenizer(text + "\n\n", add_special_tokens=False, verbose=False)["input_ids"]
    return ids
