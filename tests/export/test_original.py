"""`--base original`: W + ΔW as a merged model and as a plain adapter, and the check of the source."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from loftshard.base.errors import UserError
from loftshard.export.settings import ExportSettings
from loftshard.format.manifest import write_manifest
from loftshard.quantize.settings import Rule
from tests.support.models import save_tiny_model
from tests.support.trained import TOKENS

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:peft",
    "error::RuntimeWarning:peft",
    "ignore:.*did not match any targeted module and .*experts:RuntimeWarning",  # PEFT 0.21 applies it all the same.
)

MIXED = (
    Rule("*.0.*q_proj", lora_rank=7),
    Rule("*o_proj", bits=16, lora_rank=9),
    Rule("*.1.*v_proj", lora_rank=0),
    Rule("*.0.*down_proj", bits=2, lora_rank=3),
)


@pytest.fixture
def train(train, request):
    """Weights that no other test has, since the search accepts any true copy of a source that it comes to."""
    seed = zlib.crc32(request.node.name.encode())
    return lambda *args, model_details=(), **settings: train(
        *args, model_details={"seed": seed, **dict(model_details)}, **settings
    )


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def adapter(trained, out, **settings):
    return trained.export(out, format="peft", base="original", **settings)


def check_both_formats(trained, folder):
    merged = AutoModelForCausalLM.from_pretrained(trained.export(folder / "merged", base="original"))
    assert trained.error_of(merged, on_original=True) < 1e-5
    out = adapter(trained, folder / "peft")
    adapted = AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert trained.error_of(adapted, on_original=True) < 1e-5
    assert trained.error_of(adapted.merge_and_unload(), on_original=True) < 1e-5
    return out


def edit_manifest(trained, **changes):
    write_manifest(trained.shards.path, replace(trained.shards.manifest, **changes))


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "mixtral"])
def test_both_formats_are_the_source_plus_what_training_added(family, family_run, tmp_path):
    trained = family_run(family)
    out = check_both_formats(trained, tmp_path)
    assert (trained.logits - trained.logits_on_original).norm() > 0.01 * trained.logits.norm()
    assert config_of(out)["base_model_name_or_path"] == str(trained.folder / "source")
    assert not any(path.is_dir() or path.name == "config.json" for path in out.iterdir())
    assert len(AutoTokenizer.from_pretrained(out)) == 260
    assert "Do not quantize it by plain rounding" in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_mixed_ranks_and_widths_become_one_rank_and_one_scale(family, train, tmp_path):
    out = check_both_formats(train(family, alpha=0.7, rules=MIXED), tmp_path)
    config = config_of(out)
    experts = {"experts.gate_up_proj": 8, "experts.down_proj": 8} if family == "gpt_oss" else {}
    assert [config[key] for key in ("r", "lora_alpha", "rank_pattern", "alpha_pattern")] == [
        14,
        14,
        experts,
        experts,
    ]
    assert "--max-lora-rank 16 " in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "also"),
    [("llama", ("embed_tokens.weight",)), ("gpt2", ("wte.weight",)), ("phi", ("lm_head.weight",))],
)
def test_trained_embeddings_and_heads_travel_whole(family, also, train, tmp_path):
    out = check_both_formats(train(family, also=also), tmp_path)
    assert (out / "README.md").read_text().count("since it has trained embeddings or a head") == 2


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "phi", "gemma3_text"])
def test_trained_token_rows_are_in_every_format(family, train, tmp_path):
    trained = train(family)
    vocabulary = trained.shards.manifest.ordinary_parameters
    tables = [table for table in vocabulary if len(table.shape) == 2 and table.shape[0] == 260]
    for number, table in enumerate(tables[-1:] if family == "mistral" else tables):
        trained.rows[table.name] = [int(TOKENS[0, number]), 259]
        trained.values[f"{table.name}.rows"] = torch.full((2, table.shape[1]), 0.25)
    trained.save()
    with_base = AutoPeftModelForCausalLM.from_pretrained(trained.export(tmp_path / "both", format="peft"))
    assert trained.error_of(with_base) < 1e-5
    out = check_both_formats(trained, tmp_path)
    assert ("modules_to_save" in config_of(out)) == (family == "phi")  # whose head has a bias
    assert (out / "README.md").read_text().count("Do not give this adapter") == 2


def test_a_float32_source_keeps_its_precision(train, tmp_path):
    trained = train(model_details={"dtype": torch.float32})
    out = trained.export(tmp_path / "merged", base="original", run=None)
    ours, source = (load_file(folder / "model.safetensors") for folder in (out, trained.folder / "source"))
    assert ours.keys() == source.keys() and all(torch.equal(ours[key], source[key]) for key in source)


def test_bf16_factors_hold_an_update_far_smaller_than_the_init(train, tmp_path):
    trained = train("qwen3_moe", bits=2, calibration="synthetic", calibration_tokens=256)
    trained.values = {n: torch.lerp(trained.shards.read(n), v, 1e-3) for n, v in trained.values.items()}
    trained.save()
    out = adapter(trained, tmp_path / "peft")
    factors = load_file(out / "adapter_model.safetensors")
    save_file({key: value.bfloat16() for key, value in factors.items()}, out / "adapter_model.safetensors")
    base = AutoModelForCausalLM.from_pretrained(trained.folder / "source", dtype=torch.float32)
    before = {name: parameter.detach().double() for name, parameter in base.named_parameters()}
    merged, expected = PeftModel.from_pretrained(base, out).merge_and_unload(), trained.weights_on_original()
    for name in (matrix.name for matrix in trained.shards.manifest.matrices):
        error = merged.get_parameter(name) - expected[name]
        assert error.norm() < 2**-8 * (expected[name] - before[name]).norm()


def test_full_fine_tuning_needs_no_source(train, tmp_path):
    trained = train(bits=16, rank=0, also=(".packed",))
    expected = trained.logits
    shutil.rmtree(trained.folder / "source")
    merged = AutoModelForCausalLM.from_pretrained(trained.export(tmp_path / "merged", base="original"))
    torch.testing.assert_close(merged(trained.tokens).logits, expected)


def test_the_source_is_found_in_a_project_that_has_moved_or_else_asked_for(train, tmp_path):
    trained, out = train(), tmp_path / "out"
    expected = (trained.export(out, base="original") / "model.safetensors").read_bytes()
    project = trained.folder.rename(tmp_path / "renamed")
    moved = {"shards": project / "shards", "run": project / "run", "base": None, "overwrite": True}
    assert (trained.export(out, **moved) / "model.safetensors").read_bytes() == expected

    elsewhere = (project / "source").rename(tmp_path / "moved")
    for format in ("merged", "peft"):
        with pytest.raises(UserError, match=r"no longer where.*--model.*--base quantized"):
            trained.export(out, format=format, **moved)
    assert (trained.export(out, model=str(elsewhere), **moved) / "model.safetensors").read_bytes() == expected
    config = config_of(trained.export(out, format="peft", model=str(elsewhere), **moved))
    assert config["base_model_name_or_path"] == str(elsewhere)


def test_an_adapter_names_the_hubs_commit_and_downloads_nothing(train, tmp_path):
    trained = train()
    edit_manifest(
        trained, source=replace(trained.shards.manifest.source, name="owner/name", revision="c0ffee")
    )
    config = config_of(out := adapter(trained, tmp_path / "out"))
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/name", "c0ffee")
    assert "base_model: owner/name" in (out / "README.md").read_text()


def test_an_adapter_is_refused_for_a_source_whose_config_has_changed(train, tmp_path):
    trained = train()
    path = trained.folder / "source/config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"transformers_version": "9.9", "use_cache": False}))
    adapter(trained, tmp_path / "out")
    path.write_text(json.dumps(config | {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}))
    with pytest.raises(UserError, match=r"rope_theta is 77.*--format merged"):
        adapter(trained, tmp_path / "out")
    trained.export(tmp_path / "merged", base="original")


def test_a_stored_run_exports_though_its_source_fails_the_dry_run(family_run, tmp_path, monkeypatch):
    """0.1.0 prepared such a model, with a warning."""
    trained = family_run("llama")
    expected = (trained.export(tmp_path / "before", base="original") / "model.safetensors").read_bytes()
    monkeypatch.setattr("transformers.LlamaForCausalLM.forward", lambda *_, **__: 1 / 0)
    assert (trained.export(tmp_path / "out", base="original") / "model.safetensors").read_bytes() == expected


def test_another_model_is_refused_by_name(family_run, tmp_path):
    trained = family_run("llama")
    others = {
        "its type is qwen2, not llama": save_tiny_model(tmp_path / "type", "qwen2"),
        "other layers or sizes, as in model.layers.2": save_tiny_model(
            tmp_path / "deep", num_hidden_layers=3
        ),
        "other values in model.": save_tiny_model(tmp_path / "seed", seed=1),
        "other values in": trained.export(tmp_path / "tuned", base="original"),
    }
    for difference, other in others.items():
        for format in ("merged", "peft"):
            with pytest.raises(UserError, match=f"{other} is not the model.*{difference}.*--model"):
                trained.export(tmp_path / "out", format=format, base="original", model=str(other))
    assert not (tmp_path / "out").exists()


def test_an_adapter_does_not_name_a_namesake_of_its_source(train, tmp_path, monkeypatch):
    trained = train()
    namesake = trained.export(tmp_path / "elsewhere/source", base="original")
    monkeypatch.chdir(namesake.parent)
    real = (trained.folder / "source").rename(tmp_path / "aside")
    with pytest.raises(UserError, match=f"{namesake} is not the model.*--model"):
        adapter(trained, tmp_path / "out")
    real = real.rename(tmp_path / "source")  # The search comes to this one later.
    assert config_of(adapter(trained, tmp_path / "out"))["base_model_name_or_path"] == str(real)


def test_the_digest_knows_one_changed_weight_from_a_float32_copy(family_run, tmp_path):
    trained = family_run("llama")
    copy = shutil.copytree(trained.folder / "source", tmp_path / "copy")
    weights = {key: value.float() for key, value in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors")
    trained.export(tmp_path / "out", base="original", model=str(copy))
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] *= 1 + 2**-7
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(UserError, match="other values in its matrices"):
        trained.export(tmp_path / "out", base="original", model=str(copy))


@pytest.mark.parametrize(
    ("prepared", "changed", "amount"),
    [
        ({"rules": MIXED}, "layers.1.mlp.up_proj", 1e-4),
        ({"calibration": "synthetic"}, "layers.1.mlp.up_proj", 1e-4),
        ({"calibration": "synthetic", "bits": 2}, "layers.0.self_attn", 3e-3),
        ({"calibration": "synthetic", "bits": 2, "rank": 0}, "layers.1.mlp.up_proj", 1.0),
    ],
)
def test_a_released_folder_with_no_digest_knows_its_source(prepared, changed, amount, train, tmp_path):
    trained = train(calibration_tokens=256, **prepared)
    edit_manifest(
        trained, settings={k: v for k, v in trained.shards.manifest.settings.items() if "sha" not in k}
    )
    trained.export(tmp_path / "out", base="original")
    path, generator = Path(trained.folder, "source/model.safetensors"), torch.Generator().manual_seed(0)
    weights = load_file(path)
    for key in (key for key in weights if changed in key):
        weights[key] = (
            weights[key] + (amount * torch.randn(weights[key].shape, generator=generator)).bfloat16()
        )
    save_file(weights, shutil.copytree(path.parent, tmp_path / "other") / path.name)
    with pytest.raises(UserError, match=f"other values in model.{changed}"):
        trained.export(tmp_path / "out", base="original", model=str(tmp_path / "other"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "bnb", "base": "original"}, "has no --base original"),
        ({"format": "compressed-tensors", "base": "quantized"}, "quantize the quantized weights again"),
        ({"format": "gguf", "base": "quantized"}, "quantize the quantized weights again"),
        ({"model": "somewhere", "base": "quantized"}, "does not use"),
        ({"quant": "q4_0"}, "Add --format gguf"),
        ({"calibration": "synthetic"}, "quantizes nothing"),
        ({"format": "gguf", "calibration": "none"}, "always quantized with calibration"),
    ],
)
def test_options_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        ExportSettings(out=Path("out"), **settings)
