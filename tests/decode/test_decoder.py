"""Sampling, and the decoder as it runs with no GPU."""

import pytest
import torch
from transformers import TopPLogitsWarper

from loftshard.decode.decoder import Decoder
from loftshard.decode.request import Completion, Request
from loftshard.decode.sampling import Sampling, sample
from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from tests.support.decoding import LONG_ROPE, assert_follows, completed, prompts, stock_of
from tests.support.shards import make_shards

DRAWS = 20000


@pytest.mark.parametrize("varies", ["seed", "position"])
@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.6, 0.8)], ids=str)
def test_draws_follow_the_distribution(sampling, varies):
    logits = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    numbers = torch.arange(DRAWS)
    keys = [Completion(0, Request([], 1, seed if varies == "seed" else 0), 1).key for seed in range(DRAWS)]
    tokens, logprobs = sample(
        logits.expand(DRAWS, -1), torch.tensor(keys), numbers * (varies == "position"), sampling
    )
    scaled = logits / sampling.temperature
    torch.testing.assert_close(logprobs, scaled.log_softmax(1)[0, tokens])
    expected = DRAWS * TopPLogitsWarper(sampling.top_p)(None, scaled).softmax(1)[0]
    counts = tokens.bincount(minlength=300)
    assert not counts[expected == 0].any()
    common = expected > 5
    chi_square, freedom = ((counts - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5
    repeats, chance = (tokens[1:] == tokens[:-1]).float().mean(), (expected / DRAWS).square().sum()
    assert abs(repeats - chance) < 4 * (chance / DRAWS) ** 0.5, "neighbours draw independently"


@pytest.mark.parametrize(
    ("family", "details"),
    [
        ("gemma2", {}),
        ("gpt2", {"n_positions": 24}),  # which leaves the longest prompt room for four tokens
        ("qwen3_5_text", {}),
        ("llama", {"rope_parameters": {**LONG_ROPE, "original_max_position_embeddings": 24}}),
    ],
)
def test_a_batch_gets_the_answers_that_stock_transformers_gives_each_prompt(tmp_path, family, details):
    folder = ModelFolder(make_shards(tmp_path, family, model_details=details, iters=1))
    model = assemble_whole(
        folder, ModelOptions(torch.device("cpu"), torch.float32, lora_dropout=0.5), folder.read
    )
    stock, stops = stock_of(folder), range(4, 20)
    requests = [Request(prompt, 8, seed, stops) for seed, prompt in enumerate(prompts(20, 3, 3, 1, 11))]
    for sampling in (Sampling(), Sampling(0.7, 0.9)):
        for completion in completed(Decoder(model.train()), requests, sampling):
            assert_follows(completion, stock, sampling)
            assert not set(completion.tokens[:-1]) & set(stops)
    assert model.training and torch.is_grad_enabled()
