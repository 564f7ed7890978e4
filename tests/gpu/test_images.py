"""Images on the fused layer and the fast decoder, against stock transformers in float32 on each chat alone."""

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("PIL")

from loftshard.data.batch import collate, collate_tree
from loftshard.decode.decoder import Decoder
from loftshard.decode.request import Request
from loftshard.decode.sampling import Sampling
from loftshard.format.reader import ModelFolder
from loftshard.model import attention as dispatching
from loftshard.model.attention import Segments, TwoWayRuns, attend
from loftshard.model.compute import ComputePath
from tests.gpu.kernels.test_mixers import errors
from tests.support.decoding import stock_of
from tests.support.images import (
    CHATS,
    make_vision_shards,
    prompts_of,
    said,
    seeing_model,
    sequences_of,
    stock_answer_logprobs,
    stock_gradient,
    write_records,
)
from tests.support.matrices import draw, error

WIDE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
SHORT = [[said("user", 0), said("assistant", "A")]]


@pytest.fixture(autouse=True)
def triton_attention(monkeypatch, device):
    if device.type == "cpu":  # The interpreter would not get the attention kernels.
        monkeypatch.setattr(dispatching, "_path_of", lambda *_: ComputePath("Triton"))


# On Hopper these take Triton, cuDNN beside Triton, and FlashAttention.
@pytest.mark.parametrize(
    ("width", "lengths", "window"), [(256, (700, 324), 100), (128, (1024,), None), (96, (700, 324), None)]
)
@pytest.mark.usefixtures("cudnn_for_small_passes")
def test_an_images_tokens_see_each_other_both_ways(device, dtype, width, lengths, window):
    scale = 1 if device.type == "cuda" else 16
    runs = [(start // scale, end // scale) for start, end in ((16, 272), (272, 288), (400, 688), (720, 976))]
    bounds, window = torch.tensor([0, *lengths]).cumsum(0).int() // scale, window and window // scale
    segments = Segments(
        bounds.to(device),
        tuple(bounds.diff().tolist()),
        window,
        two_way=TwoWayRuns.of(runs, frozenset([window]), device),
    )
    token = torch.arange(int(bounds[-1]))
    example, visible = torch.bucketize(token, bounds, right=True), token[:, None] >= token
    for start, end in runs:
        visible[start:end, start:end] = True
    visible &= (example[:, None] == example) & (token[:, None] - token < (window or len(token)))

    def reference(*qkv):
        mask = visible.to(qkv[0].device)
        return torch.nn.functional.scaled_dot_product_attention(*qkv, mask, enable_gqa=True).transpose(1, 2)

    inputs = [
        draw(1, heads, len(token), width, seed=10 * n + 10, device=device, dtype=dtype)
        for n, heads in enumerate((2, 1, 1))
    ]
    found = errors(lambda *qkv: attend(*qkv, segments, width**-0.5), reference, inputs)
    assert found.max() < (0.01 if dtype is torch.bfloat16 else 1e-5), found


@pytest.fixture
def build(tmp_path, device, dtype, quick_gemms):
    def build(family):
        text = WIDE | {"published": False} | ({"rope_parameters": MROPE} if family == "qwen3_vl" else {})
        shards, chats = (
            make_vision_shards(tmp_path, family, text=text),
            CHATS if device.type == "cuda" else SHORT,
        )
        return (
            seeing_model(shards, device, dtype),
            shards,
            chats,
            write_records(tmp_path / "data.jsonl", chats),
        )

    return build


# The interpreter is slow, so it gets only the first family of each test.
def families(*names):
    return pytest.mark.parametrize("family", names if torch.cuda.is_available() else names[:1])


@families("gemma3", "qwen3_vl")
def test_fused_layers_match_stock_transformers(build, tmp_path, dtype, family):
    (model, shards, chats, source), exact = build(family), dtype is torch.float32
    assert "Layers: 2 fused." in model.paths.text()
    sequences = sequences_of(shards, source)
    expected, gradient = stock_gradient(tmp_path, chats, sequences)
    for batch, recomputed in ((collate([sequences]), 0), (collate_tree(sequences), 2))[: 1 if exact else 2]:
        model.recompute_first(recomputed)
        found = model(batch)
        gradients = torch.cat(torch.autograd.grad(found.sum(), [layer.module.lora for layer in model.layers]))
        assert error(found.detach().cpu(), expected) < (1e-5 if exact else 0.01)
        assert error(gradients.cpu(), gradient) < (1e-4 if exact else 0.08)


@families("qwen3_vl", "gemma3")
def test_the_fast_decoder_goes_on_from_images_as_stock_transformers_does(build, tmp_path, device, family):
    (model, shards, chats, source), on_gpu = build(family), device.type == "cuda"
    decoder, stock = Decoder(model), stock_of(ModelFolder(shards), source=tmp_path / "source")
    requests = [Request(prompt, 12 if on_gpu else 2) for prompt in prompts_of(shards, source)]
    for each in decoder.decode(requests, Sampling(0.0)):
        expected = stock_answer_logprobs(stock, tmp_path, chats[each.index], each.tokens)
        assert error(torch.tensor(each.logprobs), expected) < (0.03 if on_gpu else 1e-5)
    assert decoder.path.name == ("CUDA graphs" if on_gpu else "eager steps"), decoder.path
