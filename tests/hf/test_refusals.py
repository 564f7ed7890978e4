"""What is not supported is refused by name, from the config alone, and nothing is written."""

import json
import os
import sys

import huggingface_hub
import pytest
from huggingface_hub import utils
from transformers import CONFIG_MAPPING, AutoConfig

from loftshard.base.errors import UserError
from loftshard.hf.hub import locate, weight_files
from loftshard.hf.source import SourceModel
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support.models import save_tiny_model

TWO_LAYERS = {"num_hidden_layers": 2}
OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def assert_refused(model, tmp_path, message):
    with pytest.raises(UserError, match=message):
        run_loftq(LoftqSettings(model=str(model), rank=2, calibration="none", out=tmp_path / "out" / "loftq"))
    assert not list(tmp_path.glob("out/*"))


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("family", "details", "cause"),
    [
        ("bert", {}, "is an encoder"),
        ("vit", {}, "is not a causal language model"),
        ("t5", {}, "is an encoder-decoder"),
        ("bart", {}, "is an encoder-decoder"),
        ("clip", {}, "is not a causal language model"),
        ("mamba", TWO_LAYERS, "has only recurrent or state-space"),
        ("rwkv", TWO_LAYERS, "has only recurrent or state-space"),
        ("bert-generation", TWO_LAYERS, "lets each token see the later ones"),
        (
            "gemma3_text",
            {**TWO_LAYERS, "use_bidirectional_attention": True},
            "lets each token see the later ones",
        ),
        ("dory", {}, "runs some layers more than once"),
        ("deepseek_v2", TWO_LAYERS | {"num_experts_per_tok": None}, "cannot be shown to be a causal decoder"),
        ("jetmoe", TWO_LAYERS, "keeps many of its weights where"),
        ("dbrx", {"n_layers": 2, "attn_config": {"rope_theta": 1e4}}, "keeps many of its weights where"),
    ],
)
def test_an_unsupported_kind_of_model_is_refused_with_no_weights_at_hand(tmp_path, family, details, cause):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the family")
    AutoConfig.for_model(family, **details).save_pretrained(tmp_path / "source")
    assert_refused(tmp_path / "source", tmp_path, f"'{family}' {cause}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, r"already quantized \(gptq\)"),
        ({"quantization": {"bits": 4}}, "already quantized"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification, not a causal"),
        ({"architectures": ["LlamaForRewardModel"]}, "LlamaForRewardModel, not a causal"),
        ({"model_type": "unheard_of"}, "does not know the model type 'unheard_of'"),
        ({"model_type": ["llama"]}, "does not know the model type"),
        ({"hidden_size": "wide"}, "cannot read .*config.json"),
        ({"hidden_act": "unheard_of"}, "cannot build the model type 'llama'"),
    ],
)
def test_a_config_that_cannot_serve_is_refused(tmp_path, changes, message):
    edit_config(save_tiny_model(tmp_path / "source"), **changes)
    assert_refused(tmp_path / "source", tmp_path, message)


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ("model.safetensors", "pytorch_model.bin", r"only pickled weights \(pytorch_model.bin\)"),
        ("model.safetensors", "README.md", "has no model.safetensors"),
        ("model.safetensors", "model.safetensors.index.json", "names no weight files"),
        ("config.json", "adapter_config.json", "is a PEFT adapter"),
        ("generation_config.json", "adapter_config.json", "holds a PEFT adapter .* `merge_and_unload`"),
        ("config.json", "model.gguf", "GGUF, which is already quantized"),
        ("config.json", "README.md", "has no config.json"),
    ],
)
def test_a_folder_without_a_whole_model_is_refused(tmp_path, removed, added, message):
    source = save_tiny_model(tmp_path / "source")
    (source / removed).unlink()
    (source / added).write_text("{}")
    assert_refused(source, tmp_path, message)


def test_our_own_output_is_refused_as_a_source(tmp_path):
    source = str(save_tiny_model(tmp_path / "source"))
    made = run_loftq(LoftqSettings(model=source, rank=2, calibration="none", out=tmp_path / "made"))
    assert_refused(made, tmp_path, "already quantized by loftshard")


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    assert_refused(tmp_path / "absent", tmp_path, "does not exist")
    assert_refused(save_tiny_model(tmp_path / "source") / "model.safetensors", tmp_path, "is a file")


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    source, marker = save_tiny_model(tmp_path / "source"), tmp_path / "ran"
    (source / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(source, auto_map=auto_map)
    assert type(SourceModel(locate(str(source))).meta_model).__name__ == "LlamaForCausalLM"
    edit_config(source, model_type="own")
    assert_refused(source, tmp_path, "'own' needs the code .* --trust-remote-code")
    assert not marker.exists()
    trusted = SourceModel(locate(str(source), trust_remote_code=True), trust_remote_code=True)
    assert marker.exists() and type(trusted.meta_model).__name__ == "OwnModel"
    assert "own.py" in trusted.location.model_files


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub that holds one model and no cache. Lists each download's files, and whether it would draw bars."""
    source, snapshot, downloads = save_tiny_model(tmp_path / "source"), tmp_path / "0123abcd", []
    snapshot.mkdir()

    def download(name, revision, allow_patterns):
        downloads.append((allow_patterns, not utils.are_progress_bars_disabled()))
        for file in allow_patterns:
            os.link(source / file, snapshot / file)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", lambda *_, **__: os.listdir(source))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    return downloads


def test_weights_are_fetched_last_and_no_bar_goes_to_a_log(hub):
    source = SourceModel(locate("owner/model"))
    assert source.identity.revision == "0123abcd"
    assert len(hub) == 1 and "model.safetensors" not in hub[0][0]
    assert weight_files(source.location)[0].is_file()
    assert [bars for _, bars in hub] == [False, False]
