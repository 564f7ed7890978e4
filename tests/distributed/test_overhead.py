"""The trimmed ZeRO-3 hooks. This fails if DeepSpeed moves what they replace."""

from tests.support import runs
from tests.support.random_shards import SHAPES, write_random_shards
from tests.support.ranks import run_ranks


def watch_a_step(world, shards, data):
    from deepspeed.runtime.zero import partition_parameters
    from torch import nn

    trainer = runs.trainer(
        world,
        steps=9,
        batch_size=2,
        seq_len=32,
        packing=False,
        shards=shards,
        data=data,
        out=shards.parent / "run",
    )
    for _ in range(3):  # by when ZeRO-3 has its trace
        trainer.step()
    names = {id(parameter): name for name, parameter in trainer.partitions.parameters.items()}
    freed, walks = [], []
    free, walk = partition_parameters.free_param, nn.Module.named_modules
    partition_parameters.free_param = lambda parameter: (freed.append(names[id(parameter)]), free(parameter))
    nn.Module.named_modules = lambda module, *args, **kwargs: (
        walks.append(module) or walk(module, *args, **kwargs)
    )
    trainer.step()
    return freed, len(walks)


def test_a_step_frees_the_layers_keeps_the_norms_and_walks_no_tree(tmp_path):
    shards = write_random_shards(tmp_path / "shards", SHAPES["tiny"], world_size=2)
    data = runs.write_pairs(tmp_path / "pairs.jsonl")
    for freed, walks in run_ranks(2, watch_a_step, shards, data):
        counts = [freed.count(f"model.layers.{i}.{name}") for i in (0, 1) for name in ("packed", "lora")]
        assert counts == [2, 2, 1, 1]  # The last layer stays gathered from its forward to its backward.
        assert not [name for name in freed if "norm" in name]
        assert walks == 0
