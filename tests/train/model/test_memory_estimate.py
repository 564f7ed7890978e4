"""The memory estimate against the model as it is today, so that keeping more for backward fails a test.

This is the general path on the CPU. The fused layer's recorded GPU peaks are in tests/prep/commands/test_plan.py.
"""

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from prep.memory_estimate import ModelShape, Workload, footprint
from train.data.batch import collate

LENGTH, ROWS = 64, 2


def test_the_estimate_covers_what_forward_keeps_for_backward(whole):
    model, folder = whole("llama", bits=4, dtype=torch.bfloat16)
    model.train().recompute_first(0)
    batch = collate(ROWS * [[(np.arange(5, 5 + LENGTH), np.ones(LENGTH, dtype=bool))]])
    model(batch)  # Fill the caches first.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        output = model(batch)
    assert output.requires_grad
    kept = sum(event.self_cpu_memory_usage for event in recording.events())  # allocations less frees

    shape = ModelShape.stored_in(folder.manifest, model.causal_lm)
    work = Workload(1, ROWS * LENGTH, trained_elements=0, largest_trained=0, fuses=lambda *_: False)
    # Too low, and `--recompute auto` runs out of memory. On this path it errs high, by 31% at this shape.
    assert kept <= footprint(shape, work, 0).activations < 1.5 * kept
