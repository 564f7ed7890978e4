"""Run the loaded model on every rank, to find whether packing and sharing prefixes leave its results as they are.

Every rank calls these, with no engine running, and all get the same answer.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.distributed import World
from loftshard.data.batch import MicroBatch
from loftshard.hf.text_config import TextConfig
from loftshard.model.isolation import probe_isolation, probe_sharing
from loftshard.model.proof.trees import prove_trees, why_not_shared
from train.zero.config import zero_config
from train.zero.engine import Engine
from train.zero.partitions import Partitions


def packing_is_safe(partitions: Partitions, row_len: int) -> bool:
    """Run the model once, to see that nothing leaks from one packed example into the next."""
    model = partitions.model
    with _final_states(partitions) as states:
        reason = probe_isolation(states, model.causal_lm.get_input_embeddings().num_embeddings)
    chunk = TextConfig.of(model.config).attention_chunk_size
    if chunk and chunk < row_len:
        reason = f"it attends within chunks of {chunk:,} tokens, which it counts from the start of a row"
    what = "Sequence packing is off, because this model does not keep packed examples apart"
    return _unless(partitions.world, model.leak or reason, what)


def sharing_is_exact(partitions: Partitions) -> bool:
    """The kernels check themselves, and then the model runs once on a tree."""
    model, world, what = partitions.model, partitions.world, "Prefixes are not shared"
    with world.sync_errors():
        reason = why_not_shared(model) or prove_trees(model, partitions.folder)
    if not _unless(world, reason, what):
        return False
    with _final_states(partitions) as states:
        reason = probe_sharing(states, model.causal_lm.get_input_embeddings().num_embeddings)
    return _unless(world, reason, what)


def _unless(world: World, reason: str | None, what: str) -> bool:
    """True if no rank has a reason against. Else the user is told that this is off, and why."""
    against = world.sum(reason is not None)[0] > 0
    if against and world.is_main:
        note(f"{what}: {reason or 'another rank found so'}.")
    return not against


@contextmanager
def _final_states(partitions: Partitions) -> Iterator[Callable[[MicroBatch], Tensor]]:
    bf16 = partitions.model.options.dtype is torch.bfloat16
    config = zero_config(partitions.folder.manifest, bf16=bf16)
    with closing(Engine(partitions, config)) as engine, engine.evaluating() as forward:
        yield partial(forward, states_only=True)
