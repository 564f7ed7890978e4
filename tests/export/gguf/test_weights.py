"""llama.cpp computes from each family's file what transformers computes from the merged model."""

import re
import sys

import gguf
import pytest
import torch

from loftshard.base.errors import UserError
from tests.support.models import VOCAB_SIZE, load_stock
from tests.support.runs import write_pairs

IDS = torch.randint(4, 200, (48,), generator=torch.Generator().manual_seed(0)).tolist()
LENGTHS = (1, 5, 17, 31, 48)
SHAPE = {"hidden_size": 64, "intermediate_size": 96}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}


def rope(kind, **details):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **details}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rope": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "mistral": ("mistral", {"sliding_window": 300, "head_dim": 32, **rope("linear", factor=4.0)}),
    "qwen2": ("qwen2", rope("yarn", **YARN)),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "gemma3": (
        "gemma3_text",
        {
            "query_pre_attn_scalar": 24,
            "final_logit_softcapping": 2.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "gemma3 with its tower": ("gemma3", {}),
    "qwen3_5_moe with its tower": (
        "qwen3_5_moe",
        {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64},
    ),
}


def trained_case(train, case, **changes):
    family, details = CASES[case]
    return train(family, 1, model_details={**SHAPE, **details, **changes})


def merged_logits(trained, folder):
    model = load_stock(trained.export(folder, base="original"), dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([IDS])).logits[0, [length - 1 for length in LENGTHS]]
    return logits - logits.mean(-1, keepdim=True)


def error(found, expected):
    """The worst position's."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def read_tensors(folder):
    (path,) = folder.glob("*.gguf")
    return {
        tensor.name: (tensor.tensor_type.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in gguf.GGUFReader(path).tensors
    }


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_logits_of_transformers(case, train, llama_cpp, tmp_path):
    trained = trained_case(train, case)
    with llama_cpp(trained.export(tmp_path / "gguf", format="gguf", quant="bf16")) as server:
        logits = server.logits(IDS, LENGTHS, VOCAB_SIZE)
    assert error(logits, merged_logits(trained, tmp_path / "merged")) < 0.02


@pytest.mark.parametrize(
    ("case", "quant", "tolerance"),
    [("llama", "q8_0", 0.02), ("llama", None, 0.2), ("qwen3_moe", "q4_0", 0.2), ("qwen3_5", "iq4_nl", 0.2)],
)
def test_a_quantized_file_holds_the_same_model(case, quant, tolerance, train, llama_cpp, tmp_path):
    trained, data = trained_case(train, case), write_pairs(tmp_path / "data.jsonl", 400)
    calibration = {"calibration": data, "calibration_tokens": 2048}
    folder = trained.export(tmp_path / "low", format="gguf", quant=quant, **calibration)
    main_type = (quant or "iq4_nl").upper()
    assert {path.name for path in folder.iterdir()} == {
        f"model-{main_type}.gguf",
        "Modelfile",
        "README.md",
        "loftshard-export.json",
    }
    assert re.search(r"KL divergence.* \d", (folder / "README.md").read_text())

    low, full = (
        read_tensors(folder),
        read_tensors(trained.export(tmp_path / "bf16", format="gguf", quant="bf16")),
    )
    assert low.keys() == full.keys()
    for name, (kind, values) in full.items():
        outer = name in ("token_embd.weight", "output.weight")
        assert low[name][0] == ("F32" if kind == "F32" else "Q8_0" if outer else main_type), name
        assert (low[name][1] - values).norm() <= tolerance * values.norm(), name
    with llama_cpp(folder) as server:
        logits = server.logits(IDS, LENGTHS, VOCAB_SIZE)
    assert error(logits, merged_logits(trained, tmp_path / "merged")) < 2 * tolerance


def test_what_the_file_cannot_have_is_left_out_with_a_warning(train, tmp_path, capsys):
    trained = trained_case(train, "mistral", intermediate_size=72)
    folder = trained.export(tmp_path / "out", format="gguf", calibration="synthetic", calibration_tokens=512)
    kinds = {name: kind for name, (kind, _) in read_tensors(folder).items()}
    assert (kinds["blk.0.ffn_down.weight"], kinds["blk.0.ffn_up.weight"]) == ("BF16", "IQ4_NL")
    assert gguf.GGUFReader(folder / "model-IQ4_NL.gguf").fields["llama.context_length"].contents() == 300
    for text in (capsys.readouterr().err, (folder / "README.md").read_text()):
        assert "2 of 16 matrices" in text and "300 tokens" in text


@pytest.mark.parametrize(
    ("family", "details", "cause"),
    [
        ("gemma2", {}, "its type is 'gemma2'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", rope("dynamic", factor=2.0), "RoPE scaling is 'dynamic'"),
        ("qwen2", rope("yarn", **YARN, beta_fast=16), "sets beta_fast"),
        ("qwen3", {"attention_bias": True}, "no place for model.layers.0.self_attn.q_proj.bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "regular interval"),
    ],
)
def test_a_model_that_llama_cpp_would_change_is_refused(family, details, cause, train, tmp_path):
    trained = train(family, 1, model_details=details)
    (trained.folder / "source").rename(tmp_path / "moved")  # The refusal comes before the source is needed.
    with pytest.raises(UserError, match=f"{cause}.*--format merged"):
        trained.export(tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


def test_without_the_gguf_package_the_error_names_the_extra(family_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match=re.escape("pip install '.[gguf]'")):
        family_run("llama").export(tmp_path / "out", format="gguf")
