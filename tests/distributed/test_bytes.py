"""Packed bytes are only ever copied. Some of them read as NaN in bf16, and any arithmetic would change those."""

import dataclasses
from unittest.mock import patch

import torch

from loftshard.data.batch import filler
from loftshard.format.manifest import WEIGHTS, write_manifest
from loftshard.format.reader import ModelFolder
from loftshard.format.writer import describe_parameter, write_tensors
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards, reshard
from train.load import LoadRequest, load_partitioned
from train.settings import ModelSettings, TrainableSettings
from train.zero.engine import Engine

NAME = "model.layers.0.packed"


def with_every_pattern(stage_one):
    """Put all 65,536 patterns in the first layer's `packed`, and return that parameter's bits."""
    folder = ModelFolder(stage_one)
    manifest, tensors = (
        folder.manifest,
        {name: folder.read(name) for name in folder.manifest.parameter_by_name},
    )
    bits = tensors[NAME].view(torch.int16)
    bits[: 2**16] = torch.arange(-(2**15), 2**15).short()
    parameters = tuple(describe_parameter(p.name, tensors[p.name], p.aliases) for p in manifest.parameters)
    file = write_tensors(stage_one / "all.safetensors", {p.name: tensors[p.name] for p in parameters})
    files = (*(f for f in manifest.files if f.role != WEIGHTS), file)
    write_manifest(stage_one, dataclasses.replace(manifest, parameters=parameters, files=files))
    return bits


def gathered_bits(world, shards):
    with patch("loftshard.base.distributed.has_float64", lambda _: False):  # Then a sum travels as bits too.
        own = world.process_rank
        assert world.sum(2**50 + own, torch.tensor(-0.25) * own, own == 1) == [3 * 2**50 + 3, -0.75, 1]
    seen = []
    for compute in ("fp32", "bf16"):
        request = LoadRequest(
            ModelFolder(shards), ModelSettings(shards, compute), trainable=TrainableSettings()
        )
        loaded = load_partitioned(request, world)
        model = loaded.partitions.model
        engine = Engine(loaded.partitions, loaded.zero_config, ["model.layers.0.lora"])
        model.layers[0].module.register_forward_pre_hook(
            lambda m, _: seen.append(m.packed.data.view(torch.int16).clone())
        )
        with engine.evaluating() as forward:
            forward(filler())
    return seen


def test_every_16_bit_pattern_survives_pack_reshard_load_and_gather(tmp_path):
    make_shards(tmp_path, bits=8, model_details={"intermediate_size": 400})
    bits = with_every_pattern(tmp_path / "loftq")
    assert len(bits.unique()) == 2**16
    shards = reshard(reshard(tmp_path / "loftq", 2, tmp_path / "two"), 3, tmp_path / "three")
    for seen in run_ranks(3, gathered_bits, shards):
        assert len(seen) == 2
        assert all(torch.equal(gathered, bits) for gathered in seen)
