"""The fused layer against stock transformers in float64, with Q + sBA as its weights."""

import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch

pytest.importorskip("triton")

from loftshard.data.batch import collate
from loftshard.format.reader import ModelFolder
from loftshard.kernels.linear import projection, triton_path
from loftshard.kernels.linear.lora import TritonLoraGemms
from loftshard.kernels.linear.projection import Projection
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.model.fused import layer as fused_layer
from loftshard.quantize.settings import Rule
from tests.support.gradients import examples, loss_and_gradient, stock
from tests.support.matrices import draw, error
from tests.support.models import VOCAB_SIZE
from tests.support.shards import make_shards

ONE_LAYER = {"num_hidden_layers": 1}
# At these widths q, k and v join, and so do gate and up.
JOINED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64, **ONE_LAYER}
MIXED = (Rule("*k_proj", bits=8), Rule("*up_proj", bits=16), Rule("*o_proj", lora_rank=0))
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
SMALL_GEMMA4 = {
    **GEMMA4,
    "attention_k_eq_v": False,
    "global_head_dim": 16,  # Gemma 4 does not scale its scores, so wider heads magnify rounding in any layer.
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 260,
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
}
QWEN3_5 = {**ONE_LAYER, "head_dim": 32, "layer_types": ["full_attention"]}
# In bf16 a near tie may go the other way, so on a GPU every expert is chosen.
CHOSEN = {"num_experts_per_tok": 4 if torch.cuda.is_available() else 2}
LATENT = {**ONE_LAYER, **CHOSEN, "first_k_dense_replace": 0, "routed_scaling_factor": 1.8}
GROUPED = {} if torch.cuda.is_available() else {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
MODELS = {
    "llama": ("llama", {"model_details": JOINED}),
    "mistral with a window": ("mistral", {"model_details": ONE_LAYER, "bits": 3}),
    "qwen2 with biases": ("qwen2", {"model_details": JOINED, "bits": 2}),
    "qwen3 with head norms": ("qwen3", {"model_details": ONE_LAYER}),
    "mixed bits": (
        "llama",
        {"model_details": {**JOINED, "mlp_bias": True, "attention_bias": True}, "rules": MIXED},
    ),
    "gemma2 with a soft cap": ("gemma2", {"model_details": {**ONE_LAYER, "attn_logit_softcapping": 0.5}}),
    "gemma3": ("gemma3_text", {"model_details": {**ONE_LAYER, "layer_types": ["sliding_attention"]}}),
    "gemma4 with keys for values": ("gemma4_text", {"model_details": GEMMA4}),
    "phi3 with partial RoPE": ("phi3", {"model_details": {**JOINED, "partial_rotary_factor": 0.75}}),
    "qwen3.5 with an output gate": ("qwen3_5_text", {"model_details": QWEN3_5}),
    "granite with a multiplier": ("granite", {"model_details": ONE_LAYER}),
    "olmo2 with a norm over all heads": ("olmo2", {"model_details": ONE_LAYER}),
    "gemma4 with layer inputs and shared keys": ("gemma4_text", {"model_details": SMALL_GEMMA4}),
    "latent attention and a shared expert": ("deepseek_v3", {"model_details": LATENT | GROUPED}),
    "latent attention with plain queries, by halves": (
        "deepseek_v3",
        {
            "model_details": {
                **ONE_LAYER,
                "q_lora_rank": None,
                "rope_interleave": False,
                "attention_bias": True,
            }
        },
    ),
    "a gated shared expert": ("qwen2_moe", {"model_details": ONE_LAYER | CHOSEN}),
}


def built(folder, device, dtype, **options):
    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    return assemble_whole(folder, ModelOptions(device, dtype, trained, **options), folder.read).train()


def ours(folder, rows, device, dtype, recomputed=0, **options):
    return loss_and_gradient(built(folder, device, dtype, **options), rows, recomputed)


@pytest.fixture
def backward_calls(monkeypatch):
    """One entry for each backward pass of a fused layer."""
    calls, backward = [], fused_layer.FusedLayer.backward
    monkeypatch.setattr(fused_layer.FusedLayer, "backward", lambda *args: calls.append(1) or backward(*args))
    return calls


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("cudnn_for_small_passes")
def test_loss_and_gradients_match_stock_transformers(request, tmp_path, device, dtype, backward_calls, name):
    family, settings = MODELS[name]
    if "shared" in name or "latent" in name or family.startswith(("gemma", "olmo")):
        request.getfixturevalue("quick_gemms")
    folder = ModelFolder(make_shards(tmp_path, family, **settings))
    batches = [[[10, 2], [11]]] if family == "mistral" or device.type == "cuda" else [[[3, 2], [4]]]
    if device.type == "cuda":  # past the crossover: whole rows for cuDNN, then packed and padded ones
        batches += [[[1024]] * 2, [[300, 41, 170], [511]]]
    model = built(folder, device, dtype)
    assert {path.name for path in model.paths.layers} == {"fused"}, model.paths.text()
    given = []  # Backward keeps a layer's arguments, such as RoPE's angles.
    model.layers[0].module.register_forward_pre_hook(
        lambda _, __, kwargs: given.append(weakref.ref(kwargs["position_embeddings"][0])), with_kwargs=True
    )
    for rows in map(examples, batches):
        expected_loss, expected = stock(folder, rows, dtype)
        loss, gradient = loss_and_gradient(model, rows)
        assert given[-1]() is None, "the step's graph was not freed"
        assert backward_calls, "the stock layer ran instead"
        if dtype is torch.float32:
            assert error(loss, expected_loss) < 1e-6 and error(gradient, expected) < 1e-5
        else:  # No further from the truth than the stock layer, whose other operators are the stock ones.
            general = ours(folder, rows, device, dtype, fuse=False)[1]
            assert error(loss.cpu(), expected_loss) < 2e-3
            most = 0.08 if len(model.layers) > 2 else 0.03  # Rounding adds up over the layers.
            assert error(gradient.cpu(), expected) < min(1.2 * error(general.cpu(), expected), most)
        if device.type == "cuda" or name in ("llama", "gemma3") or "shared" in name:
            again, recomputed = loss_and_gradient(model, rows, recomputed=9)
            # Attention's backward adds in no fixed order on a GPU.
            assert again == loss and error(recomputed, gradient) < (2e-3 if device.type == "cuda" else 1e-9)
        backward_calls.clear()


@pytest.mark.usefixtures("quick_gemms")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_layers_of_a_multimodal_model_are_fused_in_training_too(
    tmp_path, device, dtype, backward_calls, family
):
    """The dry run calls the whole model, with its wrapper and its head. Training calls less."""
    folder, rows = ModelFolder(make_shards(tmp_path, family, iters=1)), examples([[3, 2]])
    gradient = ours(folder, rows, device, dtype, compile=False)[1]
    assert len(backward_calls) == 2
    if dtype is torch.float32:
        assert error(gradient, ours(folder, rows, device, dtype, fuse=False)[1]) < 1e-5


@pytest.mark.parametrize("wider_outputs", [False, True], ids=["o and down", "qkv and gate_up"])
def test_some_matrices_fold_lora_in_and_backward_can_be_repeated(
    tmp_path, monkeypatch, device, dtype, wider_outputs
):
    """In a large model, each matrix starts to fold at its own token count. Hopper's own GEMM never does."""
    monkeypatch.setattr("loftshard.kernels.hopper.serves", lambda *_: False)
    monkeypatch.setattr(projection, "_shared_projection", cache(Projection))
    monkeypatch.setattr(triton_path, "CROSSOVER_TOKENS", 0)
    monkeypatch.setattr(
        Projection, "_folds", lambda self, _: (self.spec.rows > self.spec.columns) == wider_outputs
    )
    folder, rows = ModelFolder(make_shards(tmp_path, model_details=JOINED)), examples([[9, 5]])
    (name,) = (layer.lora_name for layer in folder.manifest.layers)
    model = assemble_whole(folder, ModelOptions(device, dtype, frozenset([name])), folder.read).train()
    loss, expected = -model(collate(rows)).sum(), stock(folder, rows, dtype)[1]
    for _ in ("from the kept activations", "from recomputed ones"):
        (gradient,) = torch.autograd.grad(loss, model.causal_lm.get_parameter(name), retain_graph=True)
        assert error(gradient.cpu(), expected) < (1e-5 if dtype is torch.float32 else 0.03)


@pytest.mark.parametrize("family", ["llama", "helium"])  # The second one's attention runs as stock code.
def test_dropout_spares_the_init_and_repeats_its_masks(tmp_path, device, dtype, backward_calls, family):
    folder = ModelFolder(make_shards(tmp_path, family, model_details=JOINED))
    batch = collate(examples([[300, 41]] if device.type == "cuda" else [[4]]))
    (name,) = (layer.lora_name for layer in folder.manifest.layers)
    options = ModelOptions(device, dtype, frozenset([name]), lora_dropout=0.3, compile=False)
    model = assemble_whole(folder, options, folder.read)
    lora, slack = model.causal_lm.get_parameter(name), 1e-5 if dtype is torch.float32 else 3e-3

    def run(seed, recomputed=0):
        torch.manual_seed(seed)
        model.train().recompute_first(recomputed)
        logprobs = model(batch)
        return logprobs.detach(), torch.autograd.grad(logprobs.sum(), lora)[0]

    with torch.no_grad():
        assert error(model.train()(batch), model.eval()(batch)) < slack
        lora += 0.1 * draw(len(lora), device=device, dtype=dtype)
    kept, recomputed, other = run(0), run(0, 1), run(1)
    assert len(backward_calls) == 3
    assert torch.equal(kept[0], recomputed[0]) and error(recomputed[1], kept[1]) < slack
    assert error(other[1], kept[1]) > 0.1


def test_dropout_computes_the_stock_layers_formula(tmp_path, monkeypatch, device, dtype):
    """The stock layer is given the masks that the fused layer's kernels made."""
    folder = ModelFolder(make_shards(tmp_path, model_details=JOINED))
    batch, masks = collate(examples([[300, 41]] if device.type == "cuda" else [[4]])), []
    (name,) = (layer.lora_name for layer in folder.manifest.layers)

    def note_masks(gemms, x, a, seed=0, stock=TritonLoraGemms.xa):
        for chosen in torch.eye(len(a) // 8).repeat_interleave(8, 1).to(x) if seed else ():
            masks.append(torch.zeros_like(x))
            gemms.add_to_input_gradient(masks[-1], chosen.repeat(len(x), 1), torch.ones_like(a), seed)
        return stock(gemms, x, a, seed)

    def run(fuse):
        options = ModelOptions(device, dtype, frozenset([name]), lora_dropout=0.3, fuse=fuse)
        model = assemble_whole(folder, options, folder.read).train()
        lora = model.causal_lm.get_parameter(name)
        lora.data += 0.05 * draw(len(lora), device=device, dtype=dtype)
        logprobs = model(batch)
        return logprobs, torch.autograd.grad(logprobs.sum(), lora)[0]

    def dropout(x, rate, **_):
        return x * (masks.pop(0) != 0).view(x.shape) / (1 - rate)

    monkeypatch.setattr(TritonLoraGemms, "xa", note_masks)
    found = run(fuse=True)
    assert len(masks) == 7
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    errors = list(map(error, found, run(fuse=False)))
    assert errors[0] < (1e-6 if dtype is torch.float32 else 5e-3)
    assert errors[1] < (1e-5 if dtype is torch.float32 else 0.04)


def test_full_weights_held_in_float32_are_not_read_as_bf16(tmp_path, device):
    folder = ModelFolder(make_shards(tmp_path, model_details=JOINED, bits=16, rank=0, alpha=None))
    trained = frozenset(layer.packed_name for layer in folder.manifest.layers)
    options, batch = ModelOptions(device, torch.float32, trained), collate(examples([[5]]))
    with torch.no_grad():
        found, expected = (
            assemble_whole(folder, replace(options, fuse=fuse), folder.read)(batch) for fuse in (True, False)
        )
    assert error(found, expected) < 1e-6


def test_fp8_is_as_near_to_stock_transformers_as_its_rounding_allows(tmp_path, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    folder = ModelFolder(make_shards(tmp_path, "llama", model_details=JOINED))
    rows, device = examples([[700]]), torch.device("cuda", 0)
    expected_loss, expected = stock(folder, rows, torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", with_operands_in_fp8)
        allowed = error(stock(folder, rows, torch.bfloat16)[1], expected)
    for fuse in (True, False):
        loss, gradient = ours(folder, rows, device, torch.bfloat16, eight_bit="fp8", fuse=fuse)
        assert error(loss.cpu(), expected_loss) < 5e-3 and error(gradient.cpu(), expected) < 1.25 * allowed


def with_operands_in_fp8(linear, x):
    """Weights, inputs and the output's gradient are rounded to e4m3, with a scale for each row. The head is not."""

    def rounded(values):
        scale = values.detach().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return values + ((values / scale).to(torch.float8_e4m3fn).to(values.dtype) * scale - values).detach()

    if linear.out_features == VOCAB_SIZE:
        return torch.nn.functional.linear(x, linear.weight)
    y = torch.nn.functional.linear(rounded(x), rounded(linear.weight))
    y.register_hook(rounded)
    return y


def test_int8_stays_near_stock_transformers(tmp_path, device, dtype):
    deep = (
        {"hidden_size": 256, "intermediate_size": 256} if device.type == "cuda" else {}
    )  # for Hopper's tiles
    folder = ModelFolder(make_shards(tmp_path, "llama", model_details=JOINED | deep))
    rows = examples([[triton_path.CROSSOVER_TOKENS + 9]])
    expected_loss, expected = stock(folder, rows, dtype)
    for fuse, recomputed in [(True, 0), (True, 1), (False, 0)][: 3 if device.type == "cuda" else 1]:
        loss, gradient = ours(folder, rows, device, dtype, recomputed, eight_bit="int8", fuse=fuse)
        assert error(loss.cpu(), expected_loss) < 2e-3
        assert 3e-3 < error(gradient.cpu(), expected) < 0.05


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_eight_bit_gemms_can_be_set_aside(tmp_path, kind, fuse):
    if kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    folder, batch = ModelFolder(make_shards(tmp_path, model_details=JOINED)), collate(examples([[700]]))
    options = ModelOptions(torch.device("cuda", 0), torch.bfloat16, fuse=fuse)
    plain, model = (assemble_whole(folder, replace(options, eight_bit=k), folder.read) for k in (None, kind))
    with torch.no_grad():
        rounded = model(batch)
        with model.without_eight_bit():
            assert torch.equal(model(batch), plain(batch)) and not torch.equal(plain(batch), rounded)
        assert torch.equal(model(batch), rounded)
