"""The memory estimate against the model as it is today, so that keeping more for backward fails a test.

This is the stock layer on the CPU. The fused layer's recorded GPU peaks are in tests/prep/commands/test_plan.py.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from prep.distributed import World
from prep.memory_estimate import footprint
from train import recompute
from train.data.batch import collate
from train.optim import BlockPlan
from train.settings import TrainSettings

ROWS = 2


# MPT's attention is eager, and at this length its scores are most of what it keeps.
@pytest.mark.parametrize(("family", "length"), [("llama", 64), ("mpt", 512)])
def test_the_estimate_covers_what_forward_keeps_and_auto_follows_it(whole, monkeypatch, family, length):
    model, folder = whole(family, bits=4, dtype=torch.bfloat16)
    model.train().recompute_first(0)
    batch = collate(ROWS * [[(np.arange(length) % 200 + 5, np.ones(length, dtype=bool))]])
    model(batch)  # Fill the caches first.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        output = model(batch)
    assert output.requires_grad
    kept = sum(event.self_cpu_memory_usage for event in recording.events())  # allocations less frees

    partitions = SimpleNamespace(model=model, folder=folder, world=World())
    job = TrainSettings(seq_len=length), partitions, BlockPlan((tuple(model.options.trained),)), ROWS, False
    # Too low, and `--recompute auto` runs out of memory. For stock code it errs high.
    assert kept <= footprint(*recompute._workload(*job), 0).activations < 1.5 * kept
    for memory_bytes, recomputed in ((2**31, 0), (2**30, 2)):
        monkeypatch.setattr(recompute, "_memory_for_this_rank", lambda _, size=memory_bytes: size)
        assert recompute.choose_recomputed(*job) == recomputed
