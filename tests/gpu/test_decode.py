"""The fast decoder, against stock transformers in float32 on the same Q, A and B."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from loftshard.decode import proof, scheduler
from loftshard.decode.attention import CachedAttention
from loftshard.decode.decoder import Decoder
from loftshard.decode.passes import Passes
from loftshard.decode.places import BLOCK, UNIT_BYTES, Places
from loftshard.decode.request import Request
from loftshard.decode.sampling import Sampling
from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions, SlowPathWarning
from tests.support.decoding import LONG_ROPE, assert_follows, completed, prompts, stock_of
from tests.support.shards import make_shards

FAMILIES = (
    "llama",
    "gemma2",  # a window, and soft caps
    "gpt_oss",  # experts, and sinks
    "deepseek_v3",  # latent attention
    "qwen3_5_text",  # the gated delta rule
    "gpt_neox",  # no probe recognizes its layer
)


@pytest.fixture(scope="module")
def shards_of(tmp_path_factory):
    made = {}

    def make(family, **details):
        if (key := (family, str(details))) not in made:
            made[key] = make_shards(tmp_path_factory.mktemp(family), family, model_details=details, iters=1)
        return made[key]

    return make


@pytest.fixture
def load(shards_of, device, dtype, quick_gemms):
    def make(family, **details):
        folder = ModelFolder(shards_of(family, **details))
        return assemble_whole(folder, ModelOptions(device, dtype, compile=False), folder.read), stock_of(
            folder
        )

    return make


def assert_fast(decoder, device):
    assert decoder.path.name == ("CUDA graphs" if device.type == "cuda" else "eager steps"), decoder.path


class NoSyncs(TorchDispatchMode):
    """Fails what would wait for a GPU, or copy to it from the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, masks = function.name(), args[1] if "::index" in function.name() else ()
        assert not any(
            each in name for each in ("_local_scalar", "nonzero", "masked_select", "unique", "::equal")
        ), name
        assert not (name.endswith("lift_fresh") and args[0].ndim), "a tensor is made from a list"
        assert not (
            isinstance(masks, list) and any(each is not None and each.dtype is torch.bool for each in masks)
        )
        return function(*args, **kwargs or {})


class NoLists(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "cpu") or "triton" in sys._getframe(1).f_code.co_filename
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_stock_transformers_and_a_step_never_waits(load, family, device):
    model, stock = load(family)
    # Two places for three prompts, so one is refilled.
    requests = [Request(prompt, count) for prompt, count in zip(prompts(10, 1, 5), (4, 2, 3), strict=True)]
    decoder = Decoder(model, batch_size=2)
    for completion in completed(decoder, requests, Sampling()):
        assert_follows(completion, stock, Sampling(), model.options.dtype)
    assert_fast(decoder, device)
    decoder.passes._inputs.zero_()
    with torch.no_grad(), NoSyncs(), NoLists():
        decoder.passes.step(1, Sampling(0.7, 0.9))


def test_a_group_shares_its_prefill_and_the_adapter_changes_under_the_graphs(load, device, monkeypatch):
    (model, stock), sampling = load("qwen3_5_text"), Sampling(0.8)
    requests = [Request(prompt, 3, seed) for prompt in prompts(4, 6) for seed in (1, 2)]
    decoder = Decoder(model, batch_size=4)
    decoder.prepare(sampling)
    prefilled, forward = [], decoder.passes.forward
    monkeypatch.setattr(
        decoder.passes,
        "forward",
        lambda examples, *past, **more: prefilled.extend(examples) or forward(examples, *past, **more),
    )
    first = completed(decoder, requests, sampling)
    assert prefilled == prompts(4, 6) and first[0].tokens != first[1].tokens
    for completion in first:
        assert_follows(completion, stock, sampling, model.options.dtype)

    captures, folder = decoder.passes.graphs.captures, stock.folder
    for moves in (False, True):
        for layer in model.layers:
            lora = layer.module.lora
            lora.data = lora.data * 2 if moves else lora.data.mul_(2)
        for completion in completed(decoder, requests, sampling):
            assert_follows(completion, stock_of(folder, 4 if moves else 2), sampling, model.options.dtype)
        assert (decoder.passes.graphs.captures > captures) == (moves and device.type == "cuda")
    assert_fast(decoder, device)


def test_rows_grow_and_wait_for_memory_with_the_same_answers(load, device, monkeypatch):
    model, stock = load("llama", num_hidden_layers=1)
    monkeypatch.setattr(scheduler.Scheduler, "_capacity", lambda _, each: each.length + 3)
    monkeypatch.setattr(scheduler, "_STEPS_AT_ONCE", 2)
    requests = [Request(prompt, 7, seed) for seed, prompt in enumerate(prompts(BLOCK - 3, BLOCK - 4))]
    decoder, sampling = Decoder(model, batch_size=2), Sampling(1.0)
    decoder.prepare(sampling)
    decoder._memory_bytes, prefills, prefill = decoder.passes.cache.size_bytes(3 * BLOCK), [], Passes.prefill
    monkeypatch.setattr(Passes, "prefill", lambda *given: prefills.append(len(given[1])) or prefill(*given))
    for completion in completed(decoder, requests, sampling):
        assert_follows(completion, stock, sampling, model.options.dtype)
    assert prefills == [2, 1]


def test_a_row_that_outgrows_its_fixed_rope_goes_on_in_stock_code(load, device):
    model, stock = load("llama", rope_parameters={**LONG_ROPE, "original_max_position_embeddings": 8})
    decoder = Decoder(model, batch_size=2)
    found = completed(decoder, [Request(prompt, 4) for prompt in prompts(3, 7, 9)], Sampling())
    assert_fast(decoder, device)
    for completion in found:
        assert_follows(completion, stock, Sampling(), model.options.dtype)


def test_a_decoder_that_fails_its_check_gives_way_to_stock_code(load, device, monkeypatch):
    model, stock = load("llama", num_hidden_layers=1)
    monkeypatch.setattr("loftshard.model.proof.verdicts.proves_on", lambda _: True)
    monkeypatch.setattr("loftshard.model.proof.gemms.verdict", lambda *_: None)
    if device.type == "cpu":
        monkeypatch.setattr(proof, "_LENGTHS", (20, 1))
    (sound := Decoder(model)).prepare(Sampling(1.0))
    assert_fast(sound, device)
    attend = CachedAttention.attend
    monkeypatch.setattr(CachedAttention, "attend", lambda *given: attend(*given[:3], 4, None))  # It forgets.
    with pytest.warns(SlowPathWarning, match="off by"):
        (completion,) = completed(broken := Decoder(model), [Request(*prompts(9), 3)], Sampling(1.0))
    assert broken.path.name == "transformers'"
    assert_follows(completion, stock, Sampling(1.0), model.options.dtype)


@pytest.mark.parametrize(
    ("heads", "widths", "window", "softcap", "has_sinks"),
    [
        ((4, 1), (128, 128), None, None, False),
        ((2, 2), (24, 40), 70, 3.0, True),
        ((20, 1), (512, 512), 9, None, True),
    ],
)
def test_attention_over_the_cache_equals_float64(
    device, dtype, rounding, heads, widths, window, softcap, has_sinks
):
    generator, lengths = torch.Generator().manual_seed(0), (150, 1, 64)
    shapes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    qkv = [torch.randn(sum(lengths), *shape, generator=generator).to(device, dtype) for shape in shapes]
    sinks = torch.randn(heads[0], generator=generator).to(device, dtype) if has_sinks else None
    block_units, scale = 7 + heads[1] * BLOCK * sum(widths) * dtype.itemsize // UNIT_BYTES, widths[0] ** -0.5
    kernel = CachedAttention(qkv, scale, softcap, has_sinks, block_units)
    memory = torch.full(
        (9 * block_units * UNIT_BYTES // dtype.itemsize,), torch.nan, dtype=dtype, device=device
    )
    anchor = memory[len(memory) // 3 :]  # A buffer may lie on either side of it.
    rows = (3 * block_units * torch.tensor([-1, 1, 0])).repeat_interleave(torch.tensor(lengths)).to(device)
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    kernel.store(Places(anchor, rows, positions, 7), *qkv[1:])
    lasts = torch.tensor(lengths).cumsum(0).to(device) - 1
    found = kernel.attend(Places(anchor, rows[lasts], positions[lasts], 7), qkv[0][lasts], window, sinks)
    for own, (q, k, v) in zip(
        found, zip(*(each.double().split(lengths) for each in qkv), strict=True), strict=True
    ):
        k, v = (each[-(window or len(each)) :].repeat_interleave(heads[0] // heads[1], 1) for each in (k, v))
        scores = torch.einsum("hw,thw->ht", q[-1], k) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        weights = torch.cat([scores, sinks.double()[:, None]] if has_sinks else [scores], 1).softmax(1)[
            :, : len(k)
        ]
        expected = torch.einsum("ht,thw->hw", weights, v)
        assert (own - expected).norm() < 3 * rounding * expected.norm()


def test_a_step_that_cannot_be_captured_runs_eagerly(shards_of, capsys):
    folder = ModelFolder(shards_of("llama"))
    model = assemble_whole(folder, ModelOptions(torch.device("cuda", 0), torch.bfloat16), folder.read)
    model.layers[0].module.register_forward_hook(lambda _, __, output: output.sum().item() and None)
    (completion,) = completed(decoder := Decoder(model), [Request(*prompts(9), 4)], Sampling())
    assert decoder.path.name == "eager steps" and "without a CUDA graph" in capsys.readouterr().err
    assert_follows(completion, stock_of(folder), Sampling(), torch.bfloat16)
