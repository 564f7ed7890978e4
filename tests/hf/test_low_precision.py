"""A low-precision source reads as transformers or compressed-tensors decodes it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from loftshard.base.errors import UserError
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.hf.stored import low_precision
from tests.support.low_precision import as_fp8, as_int4, as_mxfp4, compressed_tensors_codec, republish
from tests.support.models import load_stock, save_tiny_model

KEY = "model.layers.1.mlp.down_proj.weight"
WIDE = {"hidden_size": 64, "intermediate_size": 96}
FP8 = {"num_bits": 8, "type": "float"}


@pytest.fixture(autouse=True)
def several_bands(monkeypatch):
    monkeypatch.setattr(low_precision, "_BAND_WEIGHTS", 2000)


def assert_reads_as(folder, expected, kind):
    source = SourceModel(locate(str(folder)))
    for name, _ in source.meta_model.named_parameters():
        assert torch.equal(source.checkpoint.read(name), expected.get_parameter(name)), name
    assert source.checkpoint.quantization == kind
    return source.checkpoint


def loaded(folder, **details):
    return load_stock(folder, dtype=torch.bfloat16, **details)


def rewrite(folder, change):
    tensors = {key: tensor.clone() for key, tensor in change(load_file(folder / "model.safetensors")).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def checkpoint_of(folder):
    return SourceModel(locate(str(folder))).checkpoint


@pytest.mark.parametrize(
    ("family", "block"), [("qwen3", (16, 8)), ("qwen3", None), ("mixtral", (8, 16)), ("deepseek_v3", (8, 8))]
)
def test_fp8_is_what_transformers_dequantizes(tmp_path, family, block):
    as_fp8(save_tiny_model(tmp_path, family, **WIDE), block)
    expected = loaded(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert not assert_reads_as(tmp_path, expected, "FP8").carried


def test_a_last_block_that_is_cut_short_keeps_the_configs_size(tmp_path):
    """80 × 136 in blocks of 48 × 96 has a 2 × 2 grid, which would also divide it evenly."""
    stored = load_file(as_fp8(save_tiny_model(tmp_path), (48, 96)) / "model.safetensors")
    scales = torch.kron(stored[f"{KEY}_scale_inv"], torch.ones(48, 96))[:80, :136]
    assert torch.equal(checkpoint_of(tmp_path).read(KEY), (stored[KEY].float() * scales).bfloat16())


@pytest.mark.parametrize("block", [(8, 8), None])
def test_fp8_experts_that_are_stored_stacked(tmp_path, block):
    stored = load_file(as_fp8(save_tiny_model(tmp_path, "gpt_oss"), block) / "model.safetensors")
    key = "model.layers.0.mlp.experts.gate_up_proj"
    expected = Fp8Dequantize(None)._dequantize_one(stored[key], stored[f"{key}_scale_inv"], torch.bfloat16)
    assert torch.equal(checkpoint_of(tmp_path).read(key), expected)


def test_fp4_codes_and_exponent_scales_in_an_fp8_checkpoint(tmp_path):
    codes = torch.randint(-128, 128, (64, 48), dtype=torch.int8)
    scales = torch.randint(119, 125, (64, 3), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    as_fp8(save_tiny_model(tmp_path, **WIDE), pattern="q_proj")
    rewrite(tmp_path, lambda t: t | {KEY: codes, KEY.replace(".weight", ".scale"): scales})
    checkpoint = checkpoint_of(tmp_path)
    assert torch.equal(checkpoint.read(KEY), Fp8Dequantize(None)._dequantize_one(codes, scales))
    assert checkpoint.quantization == "FP8 and MXFP4"


def test_mxfp4_is_what_transformers_dequantizes(tmp_path):
    as_mxfp4(save_tiny_model(tmp_path, "gpt_oss", **WIDE))
    expected = loaded(tmp_path, quantization_config=Mxfp4Config(dequantize=True))
    assert not assert_reads_as(tmp_path, expected, "MXFP4").carried


@pytest.mark.parametrize(
    ("family", "layout", "weights", "kind"),
    [
        ("llama", "pack-quantized", {"num_bits": 4, "group_size": 32}, "INT4"),
        ("qwen3_moe", "pack-quantized", {"num_bits": 4, "group_size": 16, "symmetric": False}, "INT4"),
        ("mixtral", "pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}, "INT8"),
        ("llama", "int-quantized", {"num_bits": 8, "strategy": "channel"}, "INT8"),
        ("qwen3_moe", "float-quantized", {**FP8, "strategy": "channel"}, "FP8"),
        ("llama", "float-quantized", {**FP8, "strategy": "tensor"}, "FP8"),
        ("llama", "float-quantized", {**FP8, "strategy": "block", "block_structure": [16, 32]}, "FP8"),
        (
            "llama",
            "mxfp4-pack-quantized",
            {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8},
            "MXFP4",
        ),
        (
            "llama",
            "nvfp4-pack-quantized",
            {
                **FP8,
                "num_bits": 4,
                "strategy": "tensor_group",
                "group_size": 16,
                "scale_dtype": torch.float8_e4m3fn,
            },
            "NVFP4",
        ),
    ],
)
def test_compressed_tensors_is_what_its_library_decompresses(tmp_path, family, layout, weights, kind):
    config, encode, rounded = compressed_tensors_codec(layout, **weights)
    source = save_tiny_model(tmp_path / "source", family, **WIDE)
    plain = republish(shutil.copytree(source, tmp_path / "plain"), None, rounded)
    assert not assert_reads_as(republish(source, config, encode), loaded(plain), kind).carried


@pytest.mark.parametrize("family", ["mistral3", "qwen3_5_moe", "llama4"])
def test_a_multimodal_model_and_its_tower_are_decoded(tmp_path, family):
    """Its quantizers keep each expert as linear layers, though transformers stacks them."""

    def unstacked(tensors):
        for key in [key for key, tensor in tensors.items() if tensor.ndim == 3 and ".experts." in key]:
            path, _, name = key.rpartition(".")
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            for expert, weight in enumerate(tensors.pop(key)):
                pieces = (weight.T if family == "llama4" else weight).contiguous().chunk(len(parts))
                tensors |= {f"{path}.{expert}.{p}.weight": w for p, w in zip(parts, pieces, strict=True)}
        return tensors

    config, encode, rounded = compressed_tensors_codec("float-quantized", **FP8, strategy="channel")

    def rounded_stack(weight):
        if weight.ndim == 2:
            return rounded(weight)
        matrices = weight.mT if family == "llama4" else weight
        stack = torch.stack([rounded(matrix)[""] for matrix in matrices])
        return {"": stack.mT if family == "llama4" else stack}

    source = save_tiny_model(tmp_path / "source", family)
    plain = republish(shutil.copytree(source, tmp_path / "plain"), None, rounded_stack)
    checkpoint = assert_reads_as(republish(rewrite(source, unstacked), config, encode), loaded(plain), "FP8")
    expected = load_file(plain / "model.safetensors")
    assert checkpoint.carried.keys() == checkpoint_of(plain).carried.keys()
    assert all(torch.equal(stored.read(), expected[key]) for key, stored in checkpoint.carried.items())


def test_columns_that_gptq_reordered_find_their_groups(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    groups = (torch.randperm(96, generator=torch.Generator().manual_seed(0)) // 32).int()
    rewrite(as_int4(save_tiny_model(tmp_path, **WIDE)), lambda t: t | {f"{KEY}_g_idx": groups})
    stored = load_file(tmp_path / "model.safetensors")
    expected = unpack_from_int32(stored[f"{KEY}_packed"], 4, (64, 96)) * stored[f"{KEY}_scale"][:, groups]
    assert torch.equal(checkpoint_of(tmp_path).read(KEY), expected)


def test_carried_weights_are_decoded_and_the_activations_scales_are_dropped(tmp_path, capsys):
    mtp, module = "model.layers.2.eh_proj.weight", KEY.removesuffix(".weight")
    rewrite(save_tiny_model(tmp_path), lambda t: t | {mtp: t[KEY]})
    names = (f"{module}.input_scale", f"{module}.activation_scale", "model.layers.0.self_attn.k_scale")
    checkpoint = checkpoint_of(rewrite(as_fp8(tmp_path), lambda t: t | dict.fromkeys(names, torch.ones(1))))
    assert list(checkpoint.carried) == [mtp] and "for 1 of the checkpoint's" in capsys.readouterr().err
    assert torch.equal(checkpoint.carried[mtp].read(), checkpoint.read(KEY))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {k: v for k, v in t.items() if k != f"{KEY}_scale_inv"},
            f"{KEY} is stored as F8_E4M3, with no",
        ),
        (lambda t: t | {f"{KEY}_scale_inv": torch.ones(7, 3)}, rf"\[7, 3\], which do not fit {KEY}"),
        # These divide the matrix evenly, but so do blocks that restart at each head.
        (lambda t: t | {f"{KEY}_scale_inv": torch.ones(4, 1)}, rf"\[4, 1\], which do not fit {KEY}"),
        (lambda t: t | {f"{KEY}_scale_inv": torch.ones(80, 2)}, rf"\[80, 2\], which do not fit {KEY}"),
        (lambda t: t | {f"{KEY}_scale_inv": t[f"{KEY}_scale_inv"] / 0}, f"NaN or infinite weights in {KEY}"),
    ],
)
def test_a_lost_or_bad_scale_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        checkpoint_of(rewrite(as_fp8(save_tiny_model(tmp_path)), change)).read(KEY)


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "modelopt"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "sparse"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": 1}}, "rotated"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 3}}}},
            "3 bits",
        ),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_other_schemes_are_refused_from_the_config(tmp_path, stated, named, nested):
    config = {"quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config} if nested else config))
    with pytest.raises(UserError, match=f"already quantized .*{named}.* the original weights"):
        locate(str(tmp_path))
