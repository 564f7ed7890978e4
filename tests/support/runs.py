"""The product's own training, run inside ranks that have already met; and small data for it."""

import json
import random

from train.evaluate import run_evaluation
from train.resolve import resolve_evaluation, resolve_training
from train.trainer import Trainer


def write_pairs(path, count=23, seed=0):
    """Sums of one to six terms, so that examples differ in length and in their number of labels."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        terms = [rng.randrange(50) for _ in range(rng.randint(1, 6))]
        steps = " ".join(str(sum(terms[: i + 1])) for i in range(len(terms)))
        rows.append({"prompt": "+".join(map(str, terms)) + "=", "completion": steps})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def trainer(world, **values):
    with world.sync_errors():
        job = resolve_training({"seq_len": 64, "batch_size": 5, "lr": 3e-3, "recompute": "none", **values})
        job.check(world)
    return Trainer(job, world, *job.tokenize())


def train(world, stop_after=None, **values):
    """Run to the end or, as a signal would, stop after that step. Returns the metrics."""
    running = trainer(world, **values)
    running.train(lambda: running.global_step == stop_after)
    running.close()
    world.barrier()
    return read_metrics(values["out"])


def evaluate(world, **values):
    job = resolve_evaluation({"seq_len": 64, **values})
    job.check(world)
    return run_evaluation(job, world, *job.tokenize())


def read_metrics(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def column(metrics, key):
    return [row[key] for row in metrics]
