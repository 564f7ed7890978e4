"""What sharing prefixes gains: `train`'s own steps on the same data, with sharing and without.

    python -m benchmarks.step llama-8b,prefixes=agent+dpo+chat+nothing qwen3.5-9b,prefixes=agent

The model is loaded once. Each run then gets a new `Trainer`, which chooses its passes and its memory as `train` does.
The learning rate is next to 0, so a step's loss and gradient norm are also compared between the two runs.
Options: timed_steps=2, and shrink=10 to divide the lengths. A peer's figure for the first kind of data comes from
`llama-8b,unsloth,2x3500:none,prompt=3000`.
"""

import gc
import json
import random
import statistics
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
from transformers import AutoConfig

from benchmarks.step.cases import Contender, Referee, shallow_sizes
from benchmarks.step.ours import _forget_peak, _shard, discard
from loftshard.base.distributed import World
from loftshard.data.batch import collate_tree
from tests.support.random_shards import DrawnShard
from train.load import LoadRequest, PartitionedModel, load_partitioned
from train.reference import compute_reference
from train.resolve import resolve_training
from train.trainer import Trainer
from train.zero.init import join_world
from train.zero.loading import ShardLoader

# Like Qwen3's, it keeps only the last answer's reasoning.
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>a{% endif %}"
)
_Text = Callable[[int], str]  # gives so many random letters, each of which is a token


@dataclass(frozen=True)
class Data:
    record: Callable[
        [_Text, str], dict[str, Any]
    ]  # from a source of text, and 3,000 tokens that all records get
    batch_size: int
    repeats: int = 1  # of the timed steps, where they are short
    objective: str = "sft"


def _chat(text: _Text, _: str) -> dict[str, Any]:
    turns = [
        ({"role": "user", "content": text(100)},
         {"role": "assistant", "reasoning_content": text(400), "content": text(150)})
        for _ in range(10)
    ]  # fmt: skip
    return {"messages": [message for turn in turns for message in turn]}


# An answer's last token is EOS. A chat has about as many distinct tokens as a step of plain text.
DATA = {
    "agent": Data(lambda text, common: {"prompt": common, "completion": text(499)}, 16),
    "dpo": Data(
        lambda text, _: {"prompt": text(1500), "chosen": text(249), "rejected": text(249)}, 4, 1, "dpo"
    ),
    "chat": Data(_chat, 1),
    "nothing": Data(lambda text, _: {"text": text(1023)}, 8, 2),
}


class _Runs:
    """Runs on one model."""

    def __init__(self, contender: Contender, shard: DrawnShard, world: World) -> None:
        self._contender, self._shard, self._world = contender, shard, world
        self._loaded: PartitionedModel | None = None
        self.last: Trainer

    def rows(self, timed_steps: int) -> Iterator[dict[str, Any]]:
        """Two for each kind of data. Plain text comes first, since a chat is compared with it."""
        plain_speed = None
        for name in sorted(
            self._contender.options["prefixes"].split("+"), key=lambda name: name != "nothing"
        ):
            steps = 1 + timed_steps * DATA[name].repeats
            shared = self._run(name, steps, True)
            apart = self._run(name, steps, False, self.last.batches.reference)
            shared["gain"] = round(shared["examples_per_second"] / apart["examples_per_second"], 3)
            if name == "nothing":
                plain_speed = apart["tokens_per_second"]
            elif name == "chat" and plain_speed:
                as_plain = shared["distinct_tokens"] / plain_speed
                shared["time_over_plain_text"] = round(shared["step_seconds"] / as_plain, 3)
            yield from (apart, shared)

    def _run(
        self, name: str, steps: int, sharing: bool, reference: np.ndarray | None = None
    ) -> dict[str, Any]:
        self.last = trainer = self._trainer(name, steps, sharing)
        batches, sampler = trainer.batches, trainer.batches.sampler
        if reference is not None:
            batches.reference[:] = reference
        elif self._loaded:
            compute_reference(trainer.partitions, self._loaded.zero_config, [batches])
        last = sampler.step(steps - 1)
        examples = map(sampler.data.example, np.concatenate(sampler.rows(steps - 1)))
        whole_tree = collate_tree([s for each in examples for s in each.sequences + each.rejected])

        _forget_peak()
        first = sampler.step(0)  # Two passes are enough to set up the optimizer and the allocator.
        trainer.step(replace(first, micro_batches=first.micro_batches[:2]))
        timed = [trainer.step() for _ in range(1, steps)]
        trainer.close()

        speeds = [step.tokens_per_second for step in timed]
        seconds = last.token_count / statistics.median(speeds)
        return {
            "case": f"{name}, {'shared' if sharing else 'not shared'}",
            "examples_per_second": round(last.example_count / seconds, 3),
            "step_seconds": round(seconds, 4),
            "tokens_per_second": round(statistics.median(speeds)),
            "slowest": round(min(speeds)),
            "fastest": round(max(speeds)),
            "steps": len(timed),
            "tokens": last.token_count,
            "distinct_tokens": whole_tree.input_ids.numel(),
            "passes": [batch.input_ids.numel() for batch in last.micro_batches],
            "recomputed_layers": trainer.info.recomputed_layers,
            "peak_memory_bytes": timed[-1].peak_memory_bytes,
            "last_loss": timed[-1].loss,
            "last_grad_norm": timed[-1].grad_norm,
            "paths": trainer.model.paths.text(),
        }

    def _trainer(self, name: str, steps: int, sharing: bool) -> Trainer:
        data, draw, shrink = DATA[name], random.Random(0), self._contender.options.get("shrink", 1)

        def text(tokens: int) -> str:
            return "".join(draw.choices(string.ascii_letters, k=tokens // shrink))

        path, template, common = Path(f"{name}.jsonl").resolve(), Path("chat.jinja").resolve(), text(3000)
        records = (data.record(text, common) for _ in range(data.batch_size * steps))
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        template.write_text(_TEMPLATE)
        values = {
            "shards": self._shard.path,
            "data": str(path),
            "chat_template": str(template) if name == "chat" else "none",
            "objective": data.objective,
            "batch_size": data.batch_size,
            "steps": steps,
            "lr": 1e-12,
            "share_prefixes": sharing,
        }
        job = replace(resolve_training(values), folder=self._shard)
        with patch("train.trainer.load_partitioned", self._load):
            return Trainer(job, self._world, job.tokenize()[0])

    def _load(self, request: LoadRequest, world: World, _: None) -> PartitionedModel:
        if not self._loaded:
            accumulating = replace(request, zero=replace(request.zero, accumulates=True))
            self._loaded = load_partitioned(accumulating, world, cast(ShardLoader, self._shard))
        return self._loaded


def measure(contender: Contender, referee: Referee) -> None:
    world = join_world(World())
    # A few layers compile and check every kernel, and take little of the GPU that other contenders share.
    sizes = shallow_sizes(AutoConfig.for_model(**contender.config))
    shallow = _Runs(contender, _shard(contender, world, sizes, "shallow"), world)
    list(shallow.rows(1))
    discard(shallow.last)
    del shallow
    gc.unfreeze()
    gc.collect()
    _forget_peak()

    shard = _shard(contender, world, {})
    shard.before_loading = referee.wait_for_turn
    for row in _Runs(contender, shard, world).rows(contender.options.get("timed_steps", 2)):
        referee.report(row)
