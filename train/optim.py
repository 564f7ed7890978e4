"""The learning rate of each step, and which parameters it trains. Both depend only on the step's index.

BAdam (arXiv 2404.02827) runs a fresh Adam on one block of layers for K steps, then moves to the next block.
AdamW is the case of one block that is never left, so one loop serves both.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from loftshard.format.manifest import Manifest
from train.settings import OptimizerSettings, ScheduleSettings

_DEFAULT_WARMUP_RATIO = 0.03
_USUAL_SWITCH_EVERY = 100


@dataclass(frozen=True)
class Schedule:
    """The learning rate schedule."""

    peak: float
    shape: str  # cosine, linear or constant
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, settings: ScheduleSettings, steps_per_epoch: int) -> "Schedule":
        steps = settings.steps or math.ceil((settings.epochs or 1) * steps_per_epoch)
        warmup = (
            int(_DEFAULT_WARMUP_RATIO * steps) if settings.warmup_steps is None else settings.warmup_steps
        )
        return cls(settings.lr, settings.schedule, warmup, steps)

    def lr(self, step_index: int) -> float:
        """Rises to the peak over the warm-up, then decays towards zero. No step is wasted at a rate of zero."""
        if step_index < self.warmup_steps:
            return self.peak * (step_index + 1) / (self.warmup_steps + 1)
        done = (step_index - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        remaining = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        return self.peak * remaining[self.shape]


Block = tuple[str, ...]  # parameters, by the manifest's names


@dataclass(frozen=True)
class BlockPlan:
    """Which block each step trains. A visit is `switch_every` consecutive steps on one block."""

    blocks: tuple[Block, ...]  # from the input to the output
    switch_every: int | None = None
    order: str = "ascending"
    seed: int = 0
    layers_per_block: int | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for block in self.blocks for name in block)

    def locate(self, step_index: int) -> tuple[int, int]:
        """The visit that a step belongs to, and how many steps of that visit came before it."""
        return divmod(step_index, self.switch_every) if self.switch_every else (0, step_index)

    def block_of(self, visit: int) -> Block:
        """Each cycle visits every block once."""
        cycle, place = divmod(visit, len(self.blocks))
        blocks = list(self.blocks)
        if self.order == "descending":
            blocks.reverse()
        elif self.order == "random":
            random.Random(f"{self.seed}/{cycle}").shuffle(blocks)
        return blocks[place]


def trains_full_weights(manifest: Manifest) -> bool:
    """True of `--bits 16 --rank 0`, where each layer's `packed` holds real bf16 weights and nothing else."""
    return not any(matrix.quantized or matrix.lora_rank for matrix in manifest.matrices)


@dataclass(frozen=True)
class Trainable:
    """The parameters that a job trains."""

    before: Block = ()  # the embeddings
    layers: tuple[Block, ...] = ()
    after: Block = ()  # the head, unless it is tied to the embeddings
    rows: Block = ()  # single tokens' rows of either. They are small and have much to learn, so every block has them.

    @classmethod
    def of(cls, manifest: Manifest, before: Sequence[str] = (), after: Sequence[str] = ()) -> "Trainable":
        ordinary = [parameter.name for parameter in manifest.ordinary_parameters]
        if trains_full_weights(manifest):
            layers = [
                (layer.packed_name, *(name for name in ordinary if name.startswith(f"{layer.name}.")))
                for layer in manifest.layers
            ]
        else:
            layers = [(layer.lora_name,) for layer in manifest.layers if layer.lora_elements]
        return cls(tuple(before), tuple(layers), tuple(name for name in after if name not in before))

    @property
    def names(self) -> Block:
        return sum((self.before, *self.layers, self.after, self.rows), ())

    def plan(self, settings: OptimizerSettings, seed: int, steps: int) -> BlockPlan:
        """BAdam's defaults train every block within `steps`."""
        if settings.optimizer != "badam":
            return BlockPlan((self.names,))
        room = max(steps - bool(self.before) - bool(self.after), 1)
        # Larger blocks take more memory, so they do not make up for a --switch-every that is too high.
        size = settings.layers_per_block or (
            1 if settings.switch_every else max(-(-len(self.layers) // room), 1)
        )
        grouped = [sum(self.layers[i : i + size], ()) for i in range(0, len(self.layers), size)]
        blocks = tuple(block + self.rows for block in (self.before, *grouped, self.after) if block)
        every = settings.switch_every or min(max(steps // len(blocks), 1), _USUAL_SWITCH_EVERY)
        return BlockPlan(blocks, every, settings.block_order, seed, size)
