"""Right kernels pass their checks. One that is made wrong is found out, named and left, and the results stay right."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from loftshard.format.reader import ModelFolder
from loftshard.kernels import cross_entropy, dispatch, swiglu
from loftshard.kernels.linear.projection import Projection
from loftshard.kernels.mixers import convolution
from loftshard.kernels.moe.triton_path import GroupedGemms
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions, SlowPathWarning
from loftshard.model.proof import gemms, layers, verdicts
from tests.support.gradients import examples, loss_and_gradient, stock
from tests.support.matrices import error
from tests.support.random_shards import SHAPES, write_random_shards

SMALL = SHAPES["tiny"] | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MODELS = {
    "llama": {},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3_5_text": DELTA | {"layer_types": ["linear_attention"]},
    "gemma4_text": {
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 2,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 512,
    },
}


@pytest.fixture
def build(tmp_path, monkeypatch, device, dtype):
    """Builds a model as a new process would, with the checks on. Only the verdicts on disk carry over."""
    monkeypatch.setenv("LOFTSHARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "proves_on", dispatch.triton_runs_on)
    if device.type == "cpu":  # The interpreter's time goes by the token.
        monkeypatch.setattr(gemms, "TOKEN_COUNTS", (3, 17))
        monkeypatch.setattr(layers, "BATCHES", [layers.Batch(1, (3, 2), 2, recompute=True)])

    def restart():
        verdicts._known.clear()
        dispatch._set_aside.clear()
        dispatch.forget_choices()

    def build(family="llama", **options):
        restart()
        if not (path := tmp_path / family).exists():
            write_random_shards(path, SMALL | {"model_type": family, **MODELS[family]}, lora_rank=8)
        folder = ModelFolder(path)
        trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
        return assemble_whole(folder, ModelOptions(device, dtype, trained, **options), folder.read), folder

    yield build
    restart()


def assert_right(model, folder):
    rows, dtype = examples([[4, 2]]), model.options.dtype
    gradient = loss_and_gradient(model, rows)[1]
    # Random shards do not store a mixer's rates and filters.
    buffers = {name: model.causal_lm.get_buffer(name).cpu() for name in model.causal_lm.required_buffers}
    assert error(gradient.cpu(), stock(folder, rows, dtype, buffers)[1]) < (
        1e-5 if dtype is torch.float32 else 0.1
    )


def spoil(monkeypatch, owner, name, when=lambda *_: True):
    """One element of the function's first result is wrong."""
    right = getattr(owner, name)

    def wrong(*args, **details):
        results = right(*args, **details)
        if when(*args):
            result = results if isinstance(results, torch.Tensor) else results[0]
            result.view(-1)[-1] += 20 * result.abs().max()
        return results

    monkeypatch.setattr(owner, name, wrong)


@pytest.mark.usefixtures("quick_gemms")
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_5_text", "gemma4_text"])
def test_right_kernels_pass_and_are_checked_once(build, monkeypatch, family):
    model, folder = build(family, compile=False)
    assert all(path.name.startswith("fused") for path in model.paths.layers)
    assert_right(model, folder)
    monkeypatch.setattr(layers, "_check", lambda *_: 1 / 0)
    assert build(family, compile=False)[0].paths == model.paths


@triton.jit
def _gate_with_no_activation(
    gate, up, out,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, CHUNK: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * STRIDE + tl.arange(0, WIDTH)
    tl.store(out + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.load(gate + at) * tl.load(up + at))


@pytest.mark.usefixtures("quick_gemms")
def test_a_wrong_kernel_of_the_fused_layer_leaves_the_stock_one_and_is_remembered(build, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.warns(SlowPathWarning):
        patch.setattr(swiglu, "_swiglu_forward", _gate_with_no_activation)
        model, folder = build()
        assert "1 stock (the fast layer failed its check on this GPU: " in model.paths.text()
        assert "So transformers' own is used" in capsys.readouterr().err and not dispatch.kernels_set_aside()
        assert_right(model, folder)
    with pytest.warns(SlowPathWarning):
        assert build()[0].paths == model.paths
    monkeypatch.setattr(verdicts, "_environment", lambda _: ["another version"])
    assert build()[0].paths.layers[0].name == "fused"


@pytest.mark.parametrize(("many", "fuse"), [(False, True), (True, False)], ids=["few, fused", "many, stock"])
def test_a_gemm_that_is_wrong_at_one_size_is_set_aside(build, monkeypatch, many, fuse):
    tokens = gemms.TOKEN_COUNTS[-many]
    spoil(monkeypatch, Projection, "input_gradient", lambda own, dy, *_: own._gemms and len(dy) == tokens)
    with pytest.warns(SlowPathWarning):
        model, folder = build(fuse=fuse)
    assert model.paths.gemm.name == "PyTorch" and model.paths.layers[0].name == "stock"
    assert (
        f"low-bit GEMM failed its check on this GPU: its input's gradient at {tokens} tokens"
        in model.paths.gemm.reason
    )
    assert_right(model, folder)


@pytest.mark.usefixtures("quick_gemms")
@pytest.mark.parametrize(
    ("family", "owner", "name", "blamed"),
    [
        ("qwen2_moe", GroupedGemms, "project", "the experts' grouped GEMM"),
        ("qwen3_5_text", convolution, "_run", "the stock layer with our kernels"),
        ("llama", cross_entropy, "cross_entropy_in_place", "the cross-entropy kernel"),
    ],
)
def test_a_kernel_that_the_stock_layer_uses_too_sets_all_aside(
    build, monkeypatch, family, owner, name, blamed
):
    spoil(monkeypatch, owner, name)
    with pytest.warns(SlowPathWarning):
        model, folder = build(family, compile=False)
    assert model.paths.gemm.reason.startswith(f"{blamed} failed its check")
    assert_right(model, folder)


@pytest.mark.usefixtures("quick_gemms")
def test_a_kernel_that_raises_is_left_and_tried_again_by_the_next_run(build, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(SlowPathWarning):
        patch.setattr(swiglu.SwiGlu, "backward", lambda *_: 1 / 0)
        assert "it raised ZeroDivisionError" in build()[0].paths.layers[0].reason
    assert build()[0].paths.layers[0].name == "fused"


def test_a_wrong_hopper_gemm_leaves_tritons(build, device, monkeypatch):
    from loftshard.kernels.linear.hopper_path import HopperGemms

    if not dispatch.is_hopper(device):
        pytest.skip("needs Hopper")
    spoil(monkeypatch, HopperGemms, "multiply")
    with pytest.warns(SlowPathWarning):
        model, folder = build()
    assert (model.paths.gemm.name, model.paths.layers[0].name) == ("Triton", "fused")
    assert_right(model, folder)
