"""The chunked log-probabilities against float64, and the probe of what a family does to its logits."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from loftshard.hf.meta_model import build_meta_model
from loftshard.model import head as head_module
from loftshard.model.head import Head, LogitTransform, probe_logit_transform, swap_head
from tests.support.matrices import draw, error
from tests.support.models import FAMILIES, OTHER_FAMILIES

OBJECTIVES = {
    "uniform": lambda logprobs: -logprobs.sum() * 0.3,
    "uneven": lambda logprobs: (logprobs * torch.linspace(-1, 1, 23)).sum(),  # one weight is zero
    "preference": lambda logprobs: torch.sigmoid((logprobs[:9].sum() - logprobs[9:].sum()) / 100).log(),
}


def skeleton(family, **details):
    shape = (FAMILIES | OTHER_FAMILIES)[family]
    special = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return build_meta_model(AutoConfig.for_model(family, **{**shape, **special, **details}), torch.float32)


def head_of(weight, bias=None, scale=1.0, cap=None):
    stock = torch.nn.Linear(*reversed(weight.shape))
    stock.weight, stock.bias = weight, bias
    return Head(stock, LogitTransform(scale, cap))


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.25, None), (1.0, 3.0), (2.0, 5.0)])
@pytest.mark.parametrize(
    "trained", [("hidden",), ("hidden", "weight", "bias"), ("weight",), ("hidden", "bias")]
)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_logprobs_and_their_gradients_match_float64(monkeypatch, scale, cap, trained, objective):
    monkeypatch.setattr(head_module, "_CPU_CHUNK_ELEMENTS", 5 * 97)  # 23 tokens make 5 uneven chunks
    values = {"hidden": draw(23, 16), "weight": draw(97, 16), "bias": draw(97)}
    targets = torch.arange(23) * 4
    ours = {name: torch.nn.Parameter(value.clone(), name in trained) for name, value in values.items()}
    exact = {name: value.double().requires_grad_() for name, value in values.items()}
    logprobs = head_of(ours["weight"], ours["bias"], scale, cap).logprobs(ours["hidden"], targets)
    logits = scale * (exact["hidden"] @ exact["weight"].T + exact["bias"])
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    expected = logits.log_softmax(-1)[torch.arange(23), targets]
    OBJECTIVES[objective](logprobs).backward()
    OBJECTIVES[objective](expected).backward()
    assert logprobs.dtype is torch.float32 and error(logprobs, expected) < 1e-6
    for name in trained:
        assert error(ours[name].grad, exact[name].grad) < 1e-5


@pytest.mark.parametrize(
    ("trained", "objective", "gemms"),
    [(False, "uniform", 2), (False, "uneven", 2), (True, "uniform", 3), (True, "uneven", 5)],
)
def test_only_a_trained_head_under_uneven_weights_makes_its_logits_twice(trained, objective, gemms):
    hidden, weight = draw(23, 16).requires_grad_(), torch.nn.Parameter(draw(97, 16), trained)
    gemm = 2 * 23 * 16 * 97
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.addmm_: lambda *_, **__: gemm}
    ) as flops:
        OBJECTIVES[objective](head_of(weight).logprobs(hidden, torch.arange(23))).backward()
    assert flops.get_total_flops() == gemms * gemm


@pytest.mark.parametrize("trained", [True, False])
def test_no_labels_give_a_loss_of_zero_that_backward_accepts(trained):
    hidden, weight = draw(0, 16).requires_grad_(), torch.nn.Parameter(draw(97, 16), trained)
    loss = head_of(weight).logprobs(hidden, torch.zeros(0, dtype=torch.long)).sum()
    loss.backward()
    assert loss == 0 and hidden.grad.shape == (0, 16) and not (trained and weight.grad.any())


@pytest.mark.parametrize(
    ("family", "details", "scale", "cap"),
    [
        ("llama", {}, 1.0, None),
        ("opt", {}, 1.0, None),
        ("mixtral", {}, 1.0, None),
        ("gemma2", {"final_logit_softcapping": 30.0}, 1.0, 30.0),
        ("gemma3_text", {}, 1.0, None),
        ("cohere", {"logit_scale": 0.0625}, 0.0625, None),
        ("granite", {"logits_scaling": 6.0}, 1 / 6, None),
    ],
)
def test_the_probe_finds_the_scale_and_the_cap(family, details, scale, cap):
    transform = probe_logit_transform(skeleton(family, **details))
    assert (transform.scale, transform.cap) == (pytest.approx(scale, rel=1e-5), cap)


@pytest.mark.parametrize("change", [lambda z: z.clamp(max=10), lambda z: z + 1, lambda z: z.roll(1, -1)])
def test_the_probe_declines_any_other_change_to_the_logits(change):
    model = skeleton("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    assert "more to its logits" in probe_logit_transform(model)


def test_the_probe_declines_a_change_to_the_heads_input():
    assert "changes the hidden states" in probe_logit_transform(skeleton("minicpm3"))


def test_an_exception_in_the_probe_becomes_the_reason():
    model = skeleton("llama")
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    assert swap_head(model).reason == "probing it raised ZeroDivisionError: division by zero"


def test_a_head_that_does_more_than_multiply_is_kept():
    class NormedHead(torch.nn.Linear):
        def forward(self, x):
            return x @ torch.nn.functional.normalize(self.weight).T

    model = skeleton("qwen2")
    model.lm_head = NormedHead(80, 260, bias=False, device="meta")
    assert swap_head(model).name == "full logits"
    assert not isinstance(model.lm_head, Head) and model.lm_head.transform is None
