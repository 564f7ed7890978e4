"""The product's own training, run inside ranks that have already met; and small data for it."""

import json
import random

from train.data.cache import tokenize
from train.evaluate import run_evaluation
from train.load import Session
from train.preflight import check_job, with_default_lr
from train.settings import EvalSettings, TrainSettings
from train.trainer import prepare_training, run_training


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


def prepare(world, **values):
    settings = TrainSettings(**{"seq_len": 64, "batch_size": 5, "lr": 3e-3, "recompute": "none", **values})
    with world.sync_errors():
        folder = check_job(settings, [world.process_rank])
    settings = with_default_lr(settings, folder)
    data, held_out = (
        source and tokenize(source, folder.path, settings) for source in (settings.data, settings.eval_data)
    )
    return prepare_training(Session(settings, folder, world), settings, data, held_out)


def train(world, stop_after=None, **values):
    """Run to the end or, as a signal would, stop after that step. Returns the metrics."""
    training, begun = prepare(world, **values), []
    batch_of = training.sampler.step
    training.sampler.step = lambda index: begun.append(index + 1) or batch_of(index)
    run_training(training, lambda: stop_after in begun)
    training.optimizer.close()
    world.sum(0)
    return read_metrics(values["out"])


def evaluate(world, **values):
    settings = EvalSettings(**{"seq_len": 64, **values})
    folder = check_job(settings, [world.process_rank])
    return run_evaluation(
        Session(settings, folder, world), settings, tokenize(settings.data, folder.path, settings)
    )


def read_metrics(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def column(metrics, key):
    return [row[key] for row in metrics]
