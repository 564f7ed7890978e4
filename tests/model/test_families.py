"""Every family's packed model in one process: its loss and LoRA's gradients beside the stock model's."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from loftshard.base.errors import UserError
from loftshard.data.batch import collate, collate_tree
from loftshard.format.matrix import as_in_model, dequantize, view_lora, view_matrix
from loftshard.model.attention import SEGMENTED
from loftshard.model.isolation import probe_isolation, probe_sharing
from loftshard.model.proof.trees import why_not_shared
from tests.support.matrices import error
from tests.support.models import FAMILIES, HYBRIDS, MULTIMODAL, OTHER_FAMILIES, VOCAB_SIZE, load_stock
from tests.support.reference import mean_loss

# Their scans, masks or biases know nothing of packed examples; the last one's, only in transformers 5.17.
LEAKING = {"jamba", "bloom", "mpt", "openai-gpt", "deepseek_v32", "deepseek_v4", "falcon"}
STOCK_ATTENTION = {*LEAKING, "stablelm", "gpt_neo", "gptj", "llama4", "mllama"}
UNSHARED = {*STOCK_ATTENTION, "nemotron_h", "falcon_h1"}
EXAMPLES = torch.randint(3, VOCAB_SIZE, (51,), generator=torch.Generator().manual_seed(0)).split([21, 13, 17])
EXAMPLES[1][:9], EXAMPLES[2][:11] = EXAMPLES[0][:9], EXAMPLES[0][:11]
# These have something of their own that only some versions of transformers know.
RARE = {
    # a head that scales each logit
    "dory": {"initializer_range": 1.0, "n_recurrent_loops": 1, "n_input_layers": 1, "n_output_layers": 0},
    "ergo": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},  # no gate, and a norm
}


def isolates(model):
    with torch.no_grad():
        return (
            probe_isolation(lambda batch: model(batch, states_only=True), VOCAB_SIZE) is None
            and not model.leak
        )


def shares(model):
    with torch.no_grad():
        return not (
            why_not_shared(model) or probe_sharing(lambda batch: model(batch, states_only=True), VOCAB_SIZE)
        )


def batch_of(*rows):
    return collate([[(ids.numpy(), ids.numpy() > 0) for ids in row] for row in rows])


def packed_loss(model, packing=True, sharing=False):
    batch = batch_of(EXAMPLES[:2], EXAMPLES[2:]) if packing else batch_of(*([ids] for ids in EXAMPLES))
    batch = collate_tree([(ids.numpy(), ids.numpy() > 0) for ids in EXAMPLES]) if sharing else batch
    return -model(batch).sum() / len(batch.targets)


def stock_loss(source, folder, dtype=torch.float32):
    """Of `from_pretrained` with Q + sBA for its matrices; and the flat factors that the loss depends on."""
    model = load_stock(
        source, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)
    factors, weights = {}, {}
    for layer in folder.manifest.layers:
        packed, lora = folder.read(layer.packed_name), folder.read(layer.lora_name).requires_grad_()
        factors[layer.lora_name] = lora
        for spec in layer.matrices:
            a, b = view_lora(lora, spec)
            weight = dequantize(view_matrix(packed, spec), spec) + spec.lora_scale * b @ a
            weights[spec.name] = as_in_model(weight, spec).contiguous().to(dtype)

    def forward(**inputs):
        return torch.func.functional_call(model, weights, (), {**inputs, "use_cache": False})

    return mean_loss(forward, [(ids, ids) for ids in EXAMPLES]), factors


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES, *HYBRIDS, *MULTIMODAL, *RARE])
def test_packed_loss_and_gradients_equal_the_stock_models(whole, tmp_path, family):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the family")
    model, folder = whole(family, bits=4, **RARE.get(family, {}))
    packing = isolates(model)
    assert packing or family in LEAKING
    assert model.takes_segments or family in STOCK_ATTENTION
    expected, factors = stock_loss(tmp_path / "source", folder)
    expected.backward()
    shared = shares(model)
    assert shared or family in UNSHARED
    for recomputed, sharing in ((0, False), (2, False), *([(1, True)] if shared else [])):
        model.zero_grad()
        model.recompute_first(recomputed)
        loss = packed_loss(model, packing, sharing)
        loss.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=2e-6)
        for name, lora in factors.items():
            assert error(model.causal_lm.get_parameter(name).grad, lora.grad) < 2e-5


@pytest.mark.parametrize(("target", "adapted"), [("q_proj", 1), ("experts", 2)])
def test_only_the_target_modules_have_adapters_and_gradients(whole, tmp_path, target, adapted):
    model, folder = whole("qwen3_moe", bits=4, targets=(target,))
    expected, factors = stock_loss(tmp_path / "source", folder)
    (expected + packed_loss(model)).backward()
    for layer in folder.manifest.layers:
        assert [target in matrix.name for matrix in layer.matrices if matrix.lora_rank] == [True] * adapted
        assert (
            error(model.causal_lm.get_parameter(layer.lora_name).grad, factors[layer.lora_name].grad) < 2e-5
        )


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_family_that_leaks_between_examples_is_found_out(whole, family):
    model, _ = whole(family)
    assert not isolates(model)
    with torch.no_grad():
        assert abs(packed_loss(model, packing=True) - packed_loss(model, packing=False)) > 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "stablelm", "mixtral"])
def test_changing_one_example_leaves_its_neighbour_alone(whole, family):
    model, _ = whole(family)
    first, second, _ = EXAMPLES
    with torch.no_grad():
        states = [model(batch_of([ids, second]), states_only=True) for ids in (first, first.flip(0))]
    own = len(first) - 1
    torch.testing.assert_close(states[0][own:], states[1][own:], atol=1e-5, rtol=0)
    assert error(states[0][:own], states[1][:own]) > 0.1


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "qwen3_moe", "gpt_oss", "deepseek_v3", *HYBRIDS])
def test_bf16_is_as_near_to_float32_as_the_stock_models(whole, tmp_path, family):
    # Every expert is chosen, or bf16 would break some near ties the other way.
    sizes = (FAMILIES | OTHER_FAMILIES | HYBRIDS)[family]
    every = {"num_experts_per_tok": 4} if "num_experts_per_tok" in sizes else {}
    model, folder = whole(family, bits=4, dtype=torch.bfloat16, **every)
    loss = packed_loss(model, isolates(model))
    (expected, exact), (narrow, rounded) = (
        stock_loss(tmp_path / "source", folder, d) for d in (torch.float32, torch.bfloat16)
    )
    (loss + expected + narrow).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    for name, lora in exact.items():
        allowed = 2 * error(rounded[name].grad, lora.grad)
        assert error(model.causal_lm.get_parameter(name).grad, lora.grad) < allowed < 0.25


def test_attention_scores_are_capped(whole, tmp_path):
    model, folder = whole("gemma2", attn_logit_softcapping=0.05)
    assert model.config._attn_implementation == SEGMENTED
    capped = packed_loss(model).item()
    assert capped == pytest.approx(stock_loss(tmp_path / "source", folder)[0].item(), rel=2e-6)
    for layer in model.layers:
        layer.module.self_attn.attn_logit_softcapping = None
    assert packed_loss(model).item() != pytest.approx(capped, rel=1e-4)


def test_dropout_reaches_the_experts_and_survives_recomputation(whole):
    model, folder = whole("qwen3_moe", bits=4, options={"lora_dropout": 0.5})
    with torch.no_grad():
        for layer in folder.manifest.layers:  # so that only the experts' adapters have left their start
            for spec in filter(lambda spec: spec.experts, layer.matrices):
                view_lora(model.causal_lm.get_parameter(layer.lora_name), spec)[1].normal_(std=0.3)
    plain, found = packed_loss(model), []
    for recomputed in (0, 2):
        torch.manual_seed(0)
        model.train().recompute_first(recomputed)
        loss = packed_loss(model)
        found.append((loss, *torch.autograd.grad(loss, model.layers[0].module.lora)))
    assert found[0][0].item() != pytest.approx(plain.item(), rel=1e-4)
    torch.testing.assert_close(found[0], found[1])


def test_fp8_is_refused_for_stacked_experts(whole):
    with pytest.raises(UserError, match="fp8 does not cover stacked experts"):
        whole("olmoe", bits=4, options={"eight_bit": "fp8"})


def test_an_index_past_the_last_expert_adds_nothing(whole):
    model, _ = whole("olmoe", bits=4)
    layer, x = model.layers[0], torch.randn(2, 80)

    def mixed(chosen):
        with layer.using(layer.spec.matrices):
            return layer.module.mlp.experts(x, torch.tensor(chosen), torch.ones(2, len(chosen[0])))

    torch.testing.assert_close(mixed([[1, 4], [4, 3]]), mixed([[1], [3]]))


@pytest.mark.parametrize(("family", "path"), [("llama", "mlp.up_proj"), ("gpt2", "mlp.c_fc")])
def test_a_layer_that_reads_a_weight_gets_the_adapted_one(whole, family, path):
    model, _ = whole(family, bits=4)
    layer, x = model.layers[0], torch.randn(3, 80)
    linear = layer.module.get_submodule(path)
    assert not hasattr(linear, "weight")
    layer.stock_forward = lambda x: (linear(x), x @ (linear.weight if family == "gpt2" else linear.weight.T))
    called, read = layer(x)
    torch.testing.assert_close(called, read if linear.bias is None else read + linear.bias)
    gradients = [torch.autograd.grad(y.sum(), layer.module.lora, retain_graph=True) for y in (called, read)]
    torch.testing.assert_close(*gradients)
