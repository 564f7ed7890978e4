"""What four real ranks gather, and when. Bytes are counted at torch's collective operators, whoever calls them."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from loftshard.data.batch import filler
from loftshard.format.reader import ModelFolder
from tests.support import reference, runs, trl_reference
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards

LAYERS, PASSES, STEPS = 4, 2, 3
SIZES = {"steps": STEPS, "batch_size": 4 * PASSES, "seq_len": 24}
VARIANTS = {
    "streamed": {},
    "two kept": {"keep_gathered": "2", "recompute": "all"},
    "all kept": {"keep_gathered": "auto"},
    "two machines": {},
    "slow link": {},
}
# Each takes a step with whole frozen weights on every rank, and resumes in groups of two.
RESUMED = {
    "badam": {"optimizer": "badam", "switch_every": 2, "block_order": "descending", "train_head": True},
    "dpo": {"objective": "dpo", "seq_len": 64},
}


class Traffic(TorchDispatchMode):
    """By the ranks of the group: the bytes of all-gathers' results, and those of other collectives' largest tensor."""

    def __init__(self):
        super().__init__()
        self.gathered, self.other = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            group = next(each for each in args if isinstance(each, torch.ScriptObject))
            ranks = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(group)))
            tensors = [each for each in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(each)]
            (self.gathered if "allgather" in str(operator) else self.other)[ranks] += max(
                t.nbytes for t in tensors
            )
        return operator(*args, **kwargs or {})


def as_late_as_allowed():
    """A CPU has no streams. Here a gather spoils its destination at once, and runs only when it is waited for."""
    from train.zero.link import Link

    queue, done = [], [0]

    def start(link, *batches):
        events = []
        for batch in batches:
            for transfer in batch:
                transfer.whole.fill_(math.nan)
                queue.append(transfer)
            events.append(len(queue))
        return events

    def wait(link, event=None):
        for transfer in queue[done[0] : event]:
            link._run(transfer)
            done[0] += 1

    return patch.multiple(Link, start=start, wait=wait, wait_for_all=wait)


def watch(world, name, **settings):
    from train.memory.speeds import Speeds

    if name == "two machines":
        world = replace(world, local_rank=world.process_rank % 2, local_world_size=2)
    with ExitStack() as stack:
        if name == "slow link":
            measure = lambda partitions, _: replace(Speeds.measure(partitions), frozen=1e3)  # noqa: E731
            stack.enter_context(patch("train.memory.spending._measured", measure))
        trainer = runs.trainer(world, **settings, **VARIANTS[name])
    steps = [trainer.step()]
    with Traffic() as traffic:
        steps.append(trainer.step())
    steps.append(trainer.step())
    read, embedding = [], trainer.model.causal_lm.get_input_embeddings()
    trainer.model.layers[1].module.register_forward_pre_hook(
        lambda *_: read.append(embedding.weight[5].tolist())
    )
    with trainer.optimizer.engine_for(0).evaluating() as forward:
        forward(filler())
    del trainer.model.causal_lm.model.layers[2]
    found = {
        "read": read[:],
        "with a layer skipped": trainer.step().grad_norm,
        "steps": steps,
        "traffic": (traffic.gathered, traffic.other),
        "info": trainer.info,
    }
    trainer.close()
    return found


def train_resumed(world, folder):
    for name, more in RESUMED.items():
        data = str(folder / ("preferences.jsonl" if name == "dpo" else "pairs.jsonl"))
        values = (
            SIZES | more | {"shards": folder / "shards", "data": data, "eval_split": 0.1, "batch_size": 4}
        )
        if world.world_size == 1:
            runs.train(world, out=folder / f"{name}-alone", **values)
        else:
            runs.train(world, 1, out=folder / name, **values, shard_size=1, keep_gathered="1")
            runs.train(world, out=folder / name, resume=True, shard_size=2, **values)


def train_all(world, folder):
    common = {"shards": folder / "shards", "data": str(folder / "pairs.jsonl"), **SIZES}
    with as_late_as_allowed():
        train_resumed(world, folder)
        return {name: watch(world, name, **common) for name in VARIANTS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    make_shards(
        folder, world_size=4, model_details={"num_hidden_layers": LAYERS, "tie_word_embeddings": False}
    )
    runs.write_pairs(folder / "pairs.jsonl", count=60)
    trl_reference.write_preferences(folder / "preferences.jsonl", 40)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(4, train_all, folder)


@pytest.fixture(scope="module")
def sizes(folder):
    """In bytes, as they travel: a layer's frozen weights, its adapter in float32, and the head or the embedding."""
    manifest = ModelFolder(folder / "shards").manifest
    layer = manifest.layers[0]
    return (
        layer.packed_bytes,
        4 * layer.lora_elements,
        2 * manifest.parameter_by_name["lm_head.weight"].elements,
    )


def test_every_schedule_trains_as_stock_peft_does(folder, ranks):
    shards, rates = folder / "shards", [step.lr for step in ranks[0]["streamed"]["steps"]]
    examples = reference.examples_by_step(shards, str(folder / "pairs.jsonl"), **SIZES)
    losses, norms = reference.train_plainly(reference.peft_model(shards), examples, rates)
    for name in VARIANTS:
        steps = ranks[0][name]["steps"]
        assert [step.loss for step in steps] == pytest.approx(losses, rel=1e-5), name
        assert [step.grad_norm for step in steps] == pytest.approx(norms, rel=1e-4), name


def test_a_step_gathers_each_streamed_layer_twice_a_pass_and_a_kept_adapter_once(ranks, sizes):
    packed, adapter, table = sizes

    def one_pass(layers):  # The last layer stays for its backward.
        return (2 * layers - 1) * (packed + adapter) + 2 * table

    expected = {
        "streamed": PASSES * one_pass(LAYERS),
        "two kept": PASSES * one_pass(LAYERS - 2) + 2 * adapter,
        "all kept": LAYERS * adapter,
        "slow link": one_pass(LAYERS),
    }
    for name, size in expected.items():
        found = ranks[0][name]
        assert found["traffic"][0] == {(0, 1, 2, 3): size} and found["steps"][1].gathered_bytes == size, name
    assert [ranks[0][name]["info"].micro_batch_size for name in ("streamed", "slow link")] == [1, PASSES]


def test_only_the_adapter_crosses_between_two_machines(ranks, sizes):
    packed, adapter, table = sizes
    for process_rank, found in enumerate(ranks):
        gathered, other = found["two machines"]["traffic"]
        assert gathered == {
            (0, 1) if process_rank < 2 else (2, 3): PASSES * ((2 * LAYERS - 1) * packed + 2 * table),
            (0, 1, 2, 3): PASSES * (2 * LAYERS - 1) * adapter,
        }
        # The gradients, and a few numbers.
        assert other.keys() == {(0, 1, 2, 3)} and 0 < other[0, 1, 2, 3] - PASSES * LAYERS * adapter < 100


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_with_another_shard_size_and_equals_one_ranks(folder, ranks, name):
    if not (folder / f"{name}-alone").exists():
        run_ranks(1, train_resumed, folder)
    for file in ("metrics.jsonl", "eval.jsonl"):
        ours, alone = (runs.read_metrics(folder / run, file) for run in (name, f"{name}-alone"))
        assert column(ours, "step") == column(alone, "step") and ours[-1]["step"] == STEPS
        assert column(ours, "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)


def test_a_family_may_read_its_embedding_outside_the_embeddings_call(folder, ranks):
    stored = ModelFolder(folder / "shards").read("model.embed_tokens.weight")
    assert all(found["streamed"]["read"] == [stored[5].tolist()] for found in ranks)


def test_a_skipped_layer_does_not_make_its_neighbours_overwrite_each_other(ranks):
    norms = [ranks[0][name]["with a layer skipped"] for name in ("streamed", "all kept")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)
