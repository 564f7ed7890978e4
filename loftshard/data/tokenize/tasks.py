"""The prompts that GRPO samples completions of, with their columns. They are few, so they are held in memory."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from loftshard.base.errors import UserError
from loftshard.data.images.image import PlacedImage
from loftshard.data.images.store import Spool
from loftshard.data.mixing import Mix, copies
from loftshard.data.record import IMAGES, Chat, ImagePrompt, Record, Task, Tokens, images_in, sequence_of
from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.counts import Counts
from loftshard.data.tokenize.encode import Encoded, Encoder
from loftshard.data.tokenize.store import TokenizedData

_STAND_INS = 128  # Every vocabulary has these ids.


class TokenizedTasks(TokenizedData):
    """As examples, these stand for the largest groups that could be sampled. Batching and memory are fitted to those.

    `sources` are the records and the weight of each. `positions` are the model's, and `notes` the reader's.
    """

    def __init__(
        self,
        sources: Iterable[tuple[Iterable[Record], float]],
        seed: int,
        encoder: Encoder,
        settings: DataSettings,
        positions: int,
        notes: list[str],
    ) -> None:
        self.tasks: list[Task] = []
        self.prompts: list[np.ndarray] = []
        self.images: list[tuple[PlacedImage, ...]] = []  # of each prompt
        self.notes, self.opening, self._group_size = notes, encoder.opening, settings.group_size
        limit, spool = min(settings.seq_len or positions, positions), Spool()
        self.counts, mixes = Counts(), []
        for records, weight in sources:
            first = len(self.tasks)
            for record in records:
                self._add(record, encoder, spool, limit, may_drop=bool(settings.seq_len))
            mixes.append((self._repeat(first, weight, seed), len(self.tasks) - first))
        self.columns = list(dict.fromkeys(name for task in self.tasks for name in task.columns))
        self.prompt_lengths = np.array([len(ids) for ids in self.prompts], dtype=np.int64)
        self.rooms = np.minimum(limit - self.prompt_lengths, settings.completion_tokens)  # for a completion
        self.needed_lengths = self.prompt_lengths + self.rooms
        self.lengths, self.label_counts = (
            self._group_size * self.needed_lengths,
            self._group_size * self.rooms,
        )
        self.sequence_counts, self.is_text = np.full(len(self), self._group_size), np.zeros(len(self), bool)
        longest = int(self.needed_lengths.max(initial=0))
        self.counts = replace(
            self.counts,
            seq_len=limit if settings.seq_len else longest,
            examples=len(self),
            prompts=len(self),
            images=sum(map(len, self.images)),
            split_chats=len(self),
            tokens=int(self.lengths.sum()),
            supervised_tokens=int(self.label_counts.sum()),
            longest_record=longest,
        )
        digest = hashlib.sha256()
        for task, prompt, images in zip(self.tasks, self.prompts, self.images, strict=True):
            digest.update(json.dumps([prompt.tolist(), task.reference, task.columns], default=str).encode())
            digest.update("".join(each.image.digest for each in images).encode())
        self.fingerprint = digest.hexdigest()
        if any(mix for mix, _ in mixes):
            self._weigh(Mix.joined(mixes))

    def _add(self, task: Record, encoder: Encoder, spool: Spool, limit: int, may_drop: bool) -> None:
        counts = replace(self.counts, records=self.counts.records + 1)
        if not isinstance(task, Task):
            counts = replace(counts, dropped_empty=counts.dropped_empty + 1)
        elif len(ids := encoder.encode_prompt(task.prompt)) < limit:
            self.images.append(images := tuple(e._replace(image=spool.kept(e.image)) for e in images_in(ids)))
            self.tasks.append(_holding(task, images) if images else task)
            self.prompts.append(np.array(ids, dtype=np.int32))
        elif may_drop:
            counts = replace(counts, dropped_long_prompt=counts.dropped_long_prompt + 1)
        else:
            raise UserError(
                f"{task.where}: the prompt has {len(ids):,} tokens, and the model has {limit:,} positions. "
                f"Shorten it, or give --seq-len {limit} to leave such prompts out."
            )
        self.counts = counts

    def _repeat(self, first: int, weight: float, seed: int) -> Mix | None:
        """Add the copies that the source which starts there needs."""
        lengths = np.array([len(ids) for ids in self.prompts[first:]], dtype=np.int64)
        times = copies(len(lengths), weight)
        self.tasks[first:], self.prompts[first:] = self.tasks[first:] * times, self.prompts[first:] * times
        self.images[first:] = self.images[first:] * times
        return None if weight == 1 else Mix.of(lengths, weight, seed)

    def description(self, title: str) -> str:
        counts, answered = self.counts, sum(self.tasks[n].reference is not None for n in self.epoch(0))
        dropped = f"; {counts.dropped:,} dropped ({counts.drop_reasons()})" if counts.dropped else ""
        longest = self.prompt_lengths.max()
        summary = f"{counts.prompts:,} prompt(s) of up to {longest:,} tokens, {answered:,} with an answer"
        summary += f", {counts.images:,} image(s)" if counts.images else ""
        return "\n".join([f"{title}: {summary}{dropped}.", *self.notes])

    def example(self, index: int) -> Encoded:
        completions = (np.full(self.rooms[index], n % _STAND_INS) for n in range(self._group_size))
        return Encoded([self.completed(index, each) for each in completions])

    def prompt(self, index: int) -> list[int]:
        """For the decoder."""
        ids, images = self.prompts[index].tolist(), self.images[index]
        return ImagePrompt(ids, images) if images else ids

    def completed(self, index: int, completion: np.ndarray) -> Tokens:
        ids = np.concatenate([self.prompts[index], completion], dtype=np.int64)
        return sequence_of(ids, np.arange(len(ids)) >= len(self.prompts[index]), self.images[index])

    def _scan(self) -> Iterator[Tokens]:
        for start in range(0, len(self), 1024):
            ids = np.concatenate(self.prompts[start : start + 1024])
            yield Tokens(ids, np.zeros(len(ids), bool))


def _holding(task: Task, images: Sequence[PlacedImage]) -> Task:
    """With these images in the place of its own, whose bytes may be in memory."""
    assert isinstance(task.prompt, Chat)
    kept = (each.image for each in images)
    messages = [
        {**each, IMAGES: tuple(next(kept) for _ in each[IMAGES])} if IMAGES in each else each
        for each in task.prompt.messages
    ]
    return replace(task, prompt=replace(task.prompt, messages=tuple(messages)))
