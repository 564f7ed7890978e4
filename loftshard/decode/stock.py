"""Decode with transformers' own `generate` and cache, for any model on any device."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from loftshard.data.batch import images_of_segments
from loftshard.data.record import images_in
from loftshard.decode.request import Completion
from loftshard.decode.sampling import Sampling, sample
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.hf.text_config import TextConfig
from loftshard.hf.vision.inputs import showing
from loftshard.model.causal_lm import QuantizedCausalLM

_SORTED_BATCHES = (
    16  # Prompts are sorted by length within this many batches, so early answers come out early.
)
_NO_TOKEN = 2**30
# Not cuDNN's attention, which plans anew at every length.
_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


def decode_stock(
    model: QuantizedCausalLM, completions: Sequence[Completion], sampling: Sampling, batch_size: int
) -> Iterator[Completion]:
    """Prompts are padded to one length only where the model cannot tell. Padding would run through a recurrence."""
    limits = TextConfig.of(model.config).max_positions, fixed_rope_length(model.causal_lm)
    longest = 0 if model.has_mixers or not model.takes_positions else min(filter(None, limits), default=2**62)

    def kind(completion: Completion) -> int:
        return 0 if completion.length < longest else len(completion.request.prompt)

    for window in _pieces(completions, batch_size * _SORTED_BATCHES):
        for length, alike in groupby(sorted(window, key=lambda each: -len(each.request.prompt)), kind):
            for batch in _pieces(list(alike), batch_size):
                # The longest row must not pass the model's last position, or change the others' RoPE.
                widths = {len(each.request.prompt) for each in batch}
                _generate(
                    model, batch, sampling, longest - max(widths) if not length and len(widths) > 1 else None
                )
                for each in batch:
                    if not each.done:
                        _generate(model, [each], sampling, None)
                    yield each


def _generate(
    model: QuantizedCausalLM, batch: Sequence[Completion], sampling: Sampling, most: int | None
) -> None:
    """Tokens that a completion has already are fed again one by one, as they first were."""
    device, prompts = model.options.device, [list(each.request.prompt) for each in batch]
    width, lengths = max(map(len, prompts)), torch.tensor([len(each) for each in prompts], device=device)
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=device)
    keys = torch.tensor([each.key for each in batch], device=device)

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        """Leaves greedy decoding no other choice."""
        step = so_far.shape[1] - width
        tokens, logprobs = sample(scores.float(), keys, lengths + step, sampling)
        for each, token, logprob in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
            if step == len(each.tokens) and not each.done:
                each.add(token, logprob)
        chosen = torch.tensor([each.tokens[step : step + 1] or [0] for each in batch], device=device)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

    def have_ended(*_: Any) -> Tensor:
        return torch.tensor([each.done for each in batch], device=device)

    steps = min(max(each.limit for each in batch), most or 2**62)
    placed = [
        [image.moved(width - len(each.request.prompt)) for image in images_in(each.request.prompt)]
        for each in batch
    ]
    images = images_of_segments(placed, range(0, ids.numel() + 1, width))
    seen = model.see(ids.cpu(), images) if images else None
    with sdpa_kernel(_BACKENDS), showing(model.causal_lm, seen, then_steps=True) if seen else nullcontext():
        model.causal_lm.generate(
            ids,
            attention_mask=(torch.arange(width, device=device) >= width - lengths[:, None]).long(),
            generation_config=GenerationConfig(
                max_new_tokens=steps, eos_token_id=_NO_TOKEN, pad_token_id=0, use_cache=True, do_sample=False
            ),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([have_ended]),
            **seen.token_types if seen else {},
        )


def _pieces(completions: Sequence[Completion], size: int) -> Iterator[Sequence[Completion]]:
    return (completions[start : start + size] for start in range(0, len(completions), size))
