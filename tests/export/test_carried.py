"""Tensors that training does not use reach every export bit for bit, and no rank needs them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loftshard.base.distributed import World
from loftshard.base.errors import FormatError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.manifest import CARRIED_NAME
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import tensor_bytes
from prep.commands.inspect import run_verify
from tests.support.models import save_tiny_model
from tests.support.shards import reshard
from tests.support.stage_one import prepare
from train.zero.loading import ShardLoader

EXTRA = {
    "mtp.fc.weight": torch.linspace(-1, 1, 35).view(5, 7).bfloat16(),
    "model.layers.2.enorm.weight": torch.linspace(0, 1, 9, dtype=torch.float64),
    "mtp.bound": torch.tensor(-torch.inf),
    "mtp.table": torch.arange(3, dtype=torch.uint8),
}


def with_tensors(folder, extra):
    save_tiny_model(folder, hidden_size=64, intermediate_size=128)
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def carrying(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carrying")
    source = with_tensors(folder / "source", EXTRA)
    (source / "preprocessor_config.json").write_text('{"size": 8}')
    stage_one = prepare(source, folder / "loftq", calibration="none")
    return reshard(reshard(stage_one, 3, folder / "three"), 1, folder / "shards")


@pytest.mark.parametrize(("kind", "within"), [("merged", "."), ("peft", "base"), ("bnb", "base")])
def test_every_export_has_them_under_their_own_keys_and_dtypes(carrying, tmp_path, kind, within):
    out = (
        export(
            ExportSettings(
                shards=carrying, format=kind, base="quantized", out=tmp_path / "out", dtype="float32"
            )
        )
        / within
    )
    found = load_file(out / "model.safetensors")
    for key, tensor in EXTRA.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape)
        assert tensor_bytes(found[key]) == tensor_bytes(tensor)
    assert (out / "preprocessor_config.json").read_text() == '{"size": 8}'


def test_damage_stops_verify_pack_and_export_but_no_rank(carrying, tmp_path):
    shards = shutil.copytree(carrying, tmp_path / "shards")
    (shards / CARRIED_NAME).write_bytes((shards / CARRIED_NAME).read_bytes()[:-1] + b"\xff")
    for use in (
        lambda: run_verify(shards),
        lambda: reshard(shards, 2, tmp_path / "two"),
        lambda: export(ExportSettings(shards=shards, format="merged", out=tmp_path / "out")),
    ):
        with pytest.raises(FormatError, match=CARRIED_NAME):
            use()
    assert not dict(ShardLoader(ModelFolder(shards), World()).partitions()).keys() & EXTRA.keys()


def test_an_obsolete_buffer_is_not_carried(tmp_path):
    source = with_tensors(tmp_path / "old", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    plain = prepare(source, tmp_path / "loftq", calibration="none")
    assert not (plain / CARRIED_NAME).exists()


def test_a_changed_carried_tensor_is_not_taken_for_the_same_job(tmp_path):
    for value in (1.0, 2.0):
        source = with_tensors(tmp_path / "source", {"mtp.norm.weight": torch.full((4,), value)})
        out = prepare(source, tmp_path / "loftq", calibration="none")
        assert ModelFolder(out).carried().read("mtp.norm.weight")[0] == value
