import os
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from loftshard.base.errors import UserError
from loftshard.format.codes import unpack_codes
from loftshard.format.matrix import view_matrix
from loftshard.quantize.settings import Rule

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:peft", "error::RuntimeWarning:peft")

WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def load(folder):
    return AutoPeftModelForCausalLM.from_pretrained(folder, device_map="cpu")


def layers_in_4_bits(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, bnb.nn.Linear4bit)}


@pytest.mark.parametrize(
    ("family", "details", "packed"),
    [
        ("qwen2", WIDE, 14),
        ("gemma3_text", WIDE, 14),
        ("gpt_neox", WIDE, 8),
        ("opt", {"hidden_size": 64, "ffn_dim": 128}, 12),
        ("gpt2", {"n_embd": 64}, 8),
        ("mixtral", WIDE, 8),
        (
            "qwen2_moe",
            {**WIDE, "num_experts": 6, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
            8,
        ),
        ("falcon", {"hidden_size": 64}, 0),
    ],
)
def test_stock_peft_and_bitsandbytes_give_the_logits(family, details, packed, train, tmp_path):
    trained = train(family, model_details=details, alpha=5.5)
    model = load(trained.export(tmp_path / "bnb", format="bnb", max_shard_size="20KB"))
    assert len(layers_in_4_bits(model)) == packed
    assert trained.error_of(model) < 1e-5


@pytest.mark.parametrize("scales", ["int8", "float32"])
def test_bitsandbytes_holds_our_very_codes_and_scales(scales, train, tmp_path):
    trained = train(model_details=WIDE, scales=scales)
    out = trained.export(tmp_path / "bnb", format="bnb", dtype="bfloat16")
    base, report = AutoModelForCausalLM.from_pretrained(
        out / "base", device_map="cpu", output_loading_info=True
    )
    assert not any(report.values()), report
    for layer in trained.shards.manifest.layers:
        for spec in layer.matrices:
            ours = view_matrix(trained.shards.read(layer.packed_name), spec)
            theirs = base.get_submodule(spec.label).weight
            codes = torch.cat([theirs.data >> 4, theirs.data & 15], dim=1)
            assert torch.equal(codes.view(spec.shape), unpack_codes(ours.codes, 4))
            assert torch.equal(theirs.quant_state.absmax, ours.scales().flatten())
            assert torch.equal(theirs.quant_state.code, bnb.functional.get_4bit_type("nf4", "cpu"))


def test_calibrated_codes_with_their_negative_scales_decode(train, tmp_path):
    trained = train(model_details=WIDE, calibration="synthetic", calibration_tokens=512)
    model = load(trained.export(tmp_path / "bnb", format="bnb"))
    smallest = [layer.weight.quant_state.absmax.min() for layer in layers_in_4_bits(model).values()]
    assert len(smallest) == 14 and max(smallest) < 0
    assert trained.error_of(model) < 1e-5


def test_what_bitsandbytes_cannot_hold_stays_exact_and_is_reported(train, tmp_path, capsys):
    details = {**WIDE, "intermediate_size": 96, "num_key_value_heads": 1}
    rules = (Rule("*.0.*q_proj", bits=16), Rule("*o_proj", lora_rank=2), Rule("*up_proj", lora_rank=0))
    trained = train(model_details=details, rules=rules, also=("embed_tokens.weight",))
    out = trained.export(tmp_path / "bnb", format="bnb")
    model = load(out)
    assert len(layers_in_4_bits(model)) == 7
    assert trained.error_of(model) < 1e-5
    for told in (capsys.readouterr().err, (out / "README.md").read_text()):
        assert "1 of 14 matrices, such as model.layers.0.self_attn.q_proj" in told
        assert "4 of 14 matrices, such as model.layers.0.self_attn.k_proj" in told
        assert "2 of 14 matrices, such as model.layers.0.mlp.down_proj" in told


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bits": 2}, "2-bit"),
        ({"bits": 3}, "3-bit"),
        ({"bits": 8}, "8-bit"),
        ({"bits": 16}, "all in 16 bits"),
        ({"rules": (Rule("*.1.*down_proj", bits=3),)}, "layers.1.mlp.down_proj .* 3-bit"),
    ],
)
def test_other_widths_are_refused(settings, cause, train, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*--format peft"):
        train(**settings).export(tmp_path / "bnb", format="bnb")
    assert not (tmp_path / "bnb").exists()


_WITHOUT_LOFTSHARD = """
import sys
sys.modules.update(prep=None, train=None)  # importing either now fails
import torch
from peft import AutoPeftModelForCausalLM
tokens = torch.load("tokens.pt")
with torch.no_grad():
    models = [AutoPeftModelForCausalLM.from_pretrained(folder) for folder in sys.argv[1:]]
    torch.save([model(tokens.to(model.device)).logits.float().cpu() for model in models], "logits.pt")
"""


def test_both_adapters_load_without_loftshard(train, tmp_path):
    trained = train(model_details=WIDE)
    peft = trained.export(tmp_path / "peft", format="peft")
    packed = trained.export(tmp_path / "bnb", format="bnb", dtype="bfloat16")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    torch.save(trained.tokens, elsewhere / "tokens.pt")
    command = [sys.executable, "-c", _WITHOUT_LOFTSHARD, peft, packed]
    subprocess.run(command, cwd=elsewhere, env={**os.environ, "HF_HUB_OFFLINE": "1"}, check=True)
    exact, rounded = (
        (logits - trained.logits).norm() / trained.logits.norm()
        for logits in torch.load(elsewhere / "logits.pt")
    )
    assert exact < 1e-5
    assert rounded < 0.02  # bf16 throughout
