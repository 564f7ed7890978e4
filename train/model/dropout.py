"""LoRA dropout on what training has added, and not on the start.

Ordinary LoRA starts at B = 0, so its dropout touches only what is learned. Here BA starts as a part of
the weights, and dropping its input would add noise to the model itself: on SmolLM2-135M, with W's strongest
directions in BA, a rate of 0.05 raised the loss by more than 1. So with the start B₀A₀ that the shards hold,

    y = x (Q + s B₀A₀)ᵀ + s · dropout(x) (BA − B₀A₀)ᵀ
"""

from collections.abc import Callable

from torch import Tensor, nn

from train.kernels.projection import Factors


def dropout_term(
    x: Tensor,
    rate: float,
    now: Factors,
    start: Factors,
    scale: float,
    multiply: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """What dropout adds to x (Q + sBA)ᵀ. `multiply(x, w)` is x wᵀ."""
    noise = nn.functional.dropout(x, rate) - x
    trained, initial = (multiply(multiply(noise, a), b) for a, b in (now, start))
    return scale * (trained - initial)
