"""An export's config counts MTP layers only if it has them."""

import json

import pytest
from safetensors.torch import load_file, save_file

from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from tests.support.models import save_tiny_model
from tests.support.stage_one import prepare


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize(
    ("family", "count", "key"),
    [
        ("deepseek_v3", "num_nextn_predict_layers", "model.layers.2.enorm.weight"),
        ("qwen3_5", "mtp_num_hidden_layers", "mtp.norm.weight"),
    ],
)
def test_the_count_follows_the_tensors(tmp_path, family, count, key, kept):
    source = save_tiny_model(tmp_path / "source", family, **{count: 1})
    tensors = load_file(source / "model.safetensors")
    if kept:
        save_file(tensors | {key: tensors["lm_head.weight"][0].clone()}, source / "model.safetensors")
    out = export(ExportSettings(shards=prepare(source, tmp_path / "loftq", bits=16), out=tmp_path / "out"))
    config = json.loads((out / "config.json").read_text())
    assert config.get("text_config", config)[count] == kept == (key in load_file(out / "model.safetensors"))
