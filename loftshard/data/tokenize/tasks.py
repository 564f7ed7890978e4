"""The prompts that GRPO samples completions of, with their columns. They are few, so they are held in memory."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from loftshard.base.errors import UserError
from loftshard.data.record import Record, Task, Tokens, images_in
from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.counts import Counts
from loftshard.data.tokenize.encode import Encoded, Encoder
from loftshard.data.tokenize.store import TokenizedData

_STAND_INS = 128  # Every vocabulary has these ids.


class TokenizedTasks(TokenizedData):
    """As examples, these stand for the largest groups that could be sampled. Batching and memory are fitted to those.

    `positions` are the model's, and `notes` the reader's.
    """

    def __init__(
        self,
        records: Iterable[Record],
        encoder: Encoder,
        settings: DataSettings,
        positions: int,
        notes: list[str],
    ) -> None:
        self.tasks: list[Task] = []
        self.prompts: list[np.ndarray] = []
        self.notes, self.opening, self._group_size = notes, encoder.opening, settings.group_size
        limit, counts = min(settings.seq_len or positions, positions), Counts()
        for task in records:
            counts = replace(counts, records=counts.records + 1)
            if not isinstance(task, Task):
                counts = replace(counts, dropped_empty=counts.dropped_empty + 1)
            elif images_in(ids := encoder.encode_prompt(task.prompt)):
                raise UserError(
                    f"{task.where}: GRPO takes no images. Remove the record, or use --objective sft."
                )
            elif len(ids) < limit:
                self.tasks.append(task)
                self.prompts.append(np.array(ids, dtype=np.int32))
            elif settings.seq_len:
                counts = replace(counts, dropped_long_prompt=counts.dropped_long_prompt + 1)
            else:
                raise UserError(
                    f"{task.where}: the prompt has {len(ids):,} tokens, and the model has {positions:,} positions. "
                    f"Shorten it, or give --seq-len {positions} to leave such prompts out."
                )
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
            counts,
            seq_len=limit if settings.seq_len else longest,
            examples=len(self),
            prompts=len(self),
            split_chats=len(self),
            tokens=int(self.lengths.sum()),
            supervised_tokens=int(self.label_counts.sum()),
            longest_record=longest,
        )
        digest = hashlib.sha256()
        for task, prompt in zip(self.tasks, self.prompts, strict=True):
            digest.update(json.dumps([prompt.tolist(), task.reference, task.columns], default=str).encode())
        self.fingerprint = digest.hexdigest()

    def description(self, title: str) -> str:
        counts, answered = self.counts, sum(task.reference is not None for task in self.tasks)
        dropped = f"; {counts.dropped:,} dropped ({counts.drop_reasons()})" if counts.dropped else ""
        summary = f"{len(self):,} prompt(s) of up to {self.prompt_lengths.max():,} tokens, {answered:,} with an answer"
        return "\n".join([f"{title}: {summary}{dropped}.", *self.notes])

    def example(self, index: int) -> Encoded:
        prompt, room = self.prompts[index], self.rooms[index]
        return Encoded([completed(prompt, np.full(room, n % _STAND_INS)) for n in range(self._group_size)])

    def _scan(self) -> Iterator[Tokens]:
        for start in range(0, len(self), 1024):
            ids = np.concatenate(self.prompts[start : start + 1024])
            yield Tokens(ids, np.zeros(len(ids), bool))


def completed(prompt: np.ndarray, completion: np.ndarray) -> Tokens:
    ids = np.concatenate([prompt, completion], dtype=np.int64)
    return Tokens(ids, np.arange(len(ids)) >= len(prompt))
