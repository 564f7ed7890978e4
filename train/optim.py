"""The learning rate of each step, and which parameters it trains. Both depend only on the step's index.

BAdam (arXiv 2404.02827) runs a fresh Adam on one block of layers for K steps, then moves to the next block.
AdamW is the case of one block that is never left, so one loop serves both.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from loftshard.format.manifest import Manifest


@dataclass(frozen=True)
class Schedule:
    """The learning rate schedule."""

    peak: float
    shape: str  # cosine, linear or constant
    warmup_steps: int
    total_steps: int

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


def make_blocks(
    manifest: Manifest, layers_per_block: int, before: Sequence[str] = (), after: Sequence[str] = ()
) -> tuple[Block, ...]:
    """The layers' blocks, between a block of the parameters `before` and one of those `after`."""
    ordinary = [parameter.name for parameter in manifest.ordinary_parameters]
    if trains_full_weights(manifest):
        layers = [
            (layer.packed_name, *(name for name in ordinary if name.startswith(f"{layer.name}.")))
            for layer in manifest.layers
        ]
    else:
        layers = [(layer.lora_name,) for layer in manifest.layers if layer.lora_elements]
    grouped = [sum(layers[i : i + layers_per_block], ()) for i in range(0, len(layers), layers_per_block)]
    # A tied head is the embedding, and is trained in the embedding's block.
    last = tuple(name for name in after if name not in before)
    return tuple(block for block in (tuple(before), *grouped, last) if block)
