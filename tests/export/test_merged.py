import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from loftshard.export import weights
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support.models import FAMILIES, save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.records import write_record


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def stored_shapes(folder):
    return {
        key: value.shape for file in folder.glob("*.safetensors") for key, value in load_file(file).items()
    }


def assert_holds(model, expected):
    assert dict(model.named_parameters()).keys() == expected.keys()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.double(), expected[name], rtol=1e-6, atol=1e-7)


def export_source(source, folder):
    stage_one = run_loftq(LoftqSettings(model=str(source), rank=2, calibration="none", out=folder / "loftq"))
    return export(ExportSettings(shards=stage_one, out=folder / "merged"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_with_the_trained_weights_under_save_pretraineds_keys(family, family_run, tmp_path):
    trained = family_run(family)
    out = trained.export(tmp_path / "merged", max_shard_size="100KB")
    model = load(out)
    assert_holds(model, trained.weights())
    assert trained.error_of(model) < 1e-5
    assert stored_shapes(out) == stored_shapes(trained.folder / "source")


@pytest.mark.parametrize("family", ["gpt_oss", "sarvam_moe"])
def test_transposed_experts_and_joined_keys_are_saved_as_transformers_saves_them(family, train, tmp_path):
    details = {
        "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
        "sarvam_moe": {
            "head_dim": 20,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
    }[family]
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    trained = train(family, model_details=details)
    out = trained.export(tmp_path / "merged")
    assert_holds(load(out), trained.weights())
    assert stored_shapes(out) == stored_shapes(trained.folder / "source")


@pytest.mark.parametrize("bits", [2, 3, 8, 16])
def test_every_width_is_right_across_bands_of_rows(bits, train, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_BAND_WEIGHTS", 7 * 128)
    trained = train("olmoe", world_size=3, bits=bits)
    assert_holds(load(trained.export(tmp_path / "merged")), trained.weights())


def test_bfloat16_is_rounded_once_and_the_config_says_so(train, tmp_path):
    trained = train(
        "qwen2", model_details={"dtype": torch.float32}, also=("embed_tokens.weight", "lm_head.weight")
    )
    exact = load(trained.export(tmp_path / "exact"))
    assert_holds(exact, trained.weights())
    out = export(
        ExportSettings(
            shards=trained.shards.path, run=trained.run, base="quantized", out=tmp_path / "rounded"
        )
    )
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert {value.dtype for value in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    for name, parameter in load(out).named_parameters():
        assert torch.equal(parameter, exact.get_parameter(name).bfloat16())


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_full_weight_run_is_exported_bit_for_bit(family, train, tmp_path):
    trained = train(family, bits=16, rank=0, also=("1.packed", "norm.weight", "embed_tokens.weight"))
    expected = trained.weights()
    for name, parameter in load(trained.export(tmp_path / "merged", dtype="bfloat16")).named_parameters():
        assert torch.equal(parameter, expected[name].bfloat16())


def test_with_no_run_stage_one_and_shards_give_the_same_initial_model(family_run, tmp_path):
    trained = family_run("llama")
    first = trained.export(tmp_path / "a", run=None)
    second = trained.export(tmp_path / "b", run=None, shards=trained.folder / "loftq")
    assert_holds(load(first), trained.weights(trained=False))
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def test_files_keep_to_the_size_and_the_index_finds_every_key(family_run, tmp_path):
    out = family_run("mistral").export(tmp_path / "merged", max_shard_size="50KiB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    files = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    assert index["weight_map"] == {key: name for name, tensors in files.items() for key in tensors}
    sizes = {name: sum(tensor.nbytes for tensor in tensors.values()) for name, tensors in files.items()}
    assert index["metadata"]["total_size"] == sum(sizes.values())
    assert all(sizes[name] <= 50 * 1024 or len(tensors) == 1 for name, tensors in files.items())
    with safe_open(out / min(files), "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_persistent_buffers_keep_their_values_and_type(tmp_path):
    details = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    model = tiny_model("glm4_moe", **details)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    model.get_buffer(name).data = torch.tensor([0.1, -0.2, 0.3, 1e-5])
    model.save_pretrained(tmp_path / "source")
    assert torch.equal(
        load(export_source(tmp_path / "source", tmp_path)).get_buffer(name), model.get_buffer(name)
    )


def test_tokenizer_template_and_generation_config_travel(tmp_path):
    source = save_tiny_model(tmp_path / "source")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    tokenizer.save_pretrained(source)
    GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=2).save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    config["torch_dtype"] = "float16"
    (source / "config.json").write_text(json.dumps(config))
    out = export_source(source, tmp_path)
    exported = AutoTokenizer.from_pretrained(out)
    assert exported.chat_template == tokenizer.chat_template
    assert exported("héllo").input_ids == tokenizer("héllo").input_ids
    assert GenerationConfig.from_pretrained(out).temperature == 0.3
    assert json.loads((out / "config.json").read_text()) == {**config, "torch_dtype": "bfloat16"}


def test_a_bare_source_gets_a_generation_config_and_a_warning(tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "generation_config.json").unlink()
    assert GenerationConfig.from_pretrained(export_source(tmp_path / "source", tmp_path)).eos_token_id == 2
    assert "the export has none" in capsys.readouterr().err


def test_the_runs_template_is_shipped_and_its_end_of_turn_stops_generation(family_run, tmp_path):
    trained = family_run("llama")
    run = shutil.copytree(trained.run, tmp_path / "run")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<unk>{% endfor %}"
    (run / "chat_template.jinja").write_text(template)
    out = trained.export(tmp_path / "merged", run=run)
    assert AutoTokenizer.from_pretrained(out).chat_template == template
    assert GenerationConfig.from_pretrained(out).eos_token_id == [2, 3]


def test_the_card_names_the_source_and_the_settings(family_run, tmp_path):
    trained = family_run("llama")
    run = shutil.copytree(trained.run, tmp_path / "run")
    write_record(run, lr=0.000321, data=["a|b.jsonl", "hf:owner/set"])
    card = (trained.export(tmp_path / "merged", run=run) / "README.md").read_text()
    for row in ("source | `a local llama model`", "alpha | `5.5`", "steps trained | `17`"):
        assert row in card
    assert "lr | `0.000321`" in card and "data | `hf:owner/set`" in card


@pytest.mark.parametrize("format", ["merged", "peft"])
def test_the_tokenizer_gives_the_trained_ids_where_transformers_would_rebuild_it(
    format, family_run, tmp_path
):
    trained, text = family_run("qwen2"), "Cafe\u0301 1234"
    out = trained.export(tmp_path / "out", format=format, base="original")
    defined = Tokenizer.from_file(str(trained.folder / "source/tokenizer.json"))
    assert AutoTokenizer.from_pretrained(out)(text).input_ids == defined.encode(text).ids
    assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] != "TokenizersBackend"


def test_an_end_of_turn_that_is_no_token_is_a_stop_string(family_run, tmp_path):
    trained = family_run("llama")
    run = shutil.copytree(trained.run, tmp_path / "run")
    (run / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<END>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    out = trained.export(tmp_path / "out", run=run, format="peft", base="original")
    assert GenerationConfig.from_pretrained(out).stop_strings == ["<END>"]
    assert "SGLang, since it has stop tokens" in (out / "README.md").read_text()
