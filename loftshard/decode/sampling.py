"""Choose each row's next token, on the device and with no generator's state.

A draw is the Gumbel-max trick twice: for a chunk of the vocabulary, and then for a token within it. That is exact,
and takes a few thousand random numbers and not one for each token. They are hashes of the row's key and position.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 128
_COLDEST = 1e-5  # Below this temperature sampling is greedy in effect, and the logits may overflow.
# SplitMix64's constants, as int64.
_INCREMENT, _FIRST, _SECOND = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0


def sample(logits: Tensor, keys: Tensor, positions: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """From float32 [rows, vocabulary]: the tokens for these positions, and their log-probabilities.

    Those are at the temperature, or at 1 if it is greedy, and over the whole vocabulary whatever `top_p` is.
    """
    greedy = sampling.temperature < _COLDEST
    if not greedy and sampling.temperature != 1:
        logits = logits / sampling.temperature
    if spare := -logits.shape[1] % _CHUNK:
        logits = torch.nn.functional.pad(logits, (0, spare), value=-torch.inf)
    chunks = logits.unflatten(1, (-1, _CHUNK))
    masses = chunks.logsumexp(2)
    total = masses.logsumexp(1, keepdim=True)
    if greedy:
        tokens = logits.argmax(1, keepdim=True)
    else:
        if sampling.top_p < 1:
            chunks = _nucleus(logits, total, sampling.top_p).view(chunks.shape)
            masses = chunks.logsumexp(2)
        noise = _gumbel(keys, positions, _CHUNK + masses.shape[1])
        chunk = (masses + noise[:, _CHUNK:]).argmax(1, keepdim=True)
        within = chunks.gather(1, chunk[..., None].expand(-1, 1, _CHUNK))[:, 0] + noise[:, :_CHUNK]
        tokens = chunk * _CHUNK + within.argmax(1, keepdim=True)
    return tokens[:, 0], (logits.gather(1, tokens) - total)[:, 0]


def _nucleus(logits: Tensor, total: Tensor, top_p: float) -> Tensor:
    """Without the tokens that are less likely than the last one needed to reach `top_p`."""
    ranked = logits.sort(1, descending=True).values
    last = ((ranked - total).exp().cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
    return logits.masked_fill(logits < ranked.gather(1, last), -torch.inf)


def _gumbel(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """[rows, count]. Products wrap around, and the masks make the shifts unsigned."""
    bits = keys[:, None] + (positions[:, None] * count + torch.arange(count, device=keys.device)) * _INCREMENT
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        bits = (bits ^ (bits >> shift) & (2 ** (64 - shift) - 1)) * factor
    uniform = (bits >> 41).float() * 2.0**-23 + (0.5 + 2.0**-24)
    return -(-uniform.log()).log()
