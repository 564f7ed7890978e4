"""Check the grouped GEMMs, the sort and the gate of a stack of experts, against a loop over them in PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from loftshard.kernels import hopper
from loftshard.model.layer import QuantizedLayer
from loftshard.model.moe import QuantizedExperts
from loftshard.model.proof import gemms
from loftshard.model.proof.verdicts import beyond, difference, give_up, verdict

_BUSY_EXPERTS = 4  # beyond the k of a token. The kernel goes by the mean load, and the loop's time by this.


def prove_experts(layer: QuantizedLayer, experts: QuantizedExperts, k: int, subject: str) -> None:
    """Set aside the kernels that fail. The layer has weights."""
    device, dtype = layer.options.device, layer.options.dtype
    # Two GEMMs and a gate lie between the input and a result, and a gate's derivative may jump.
    check = lambda: beyond(_differences(layer, experts, k), 4 * gemms.limit(dtype, None))  # noqa: E731
    if failure := verdict(device, f"the experts of {subject}", check):
        on_hopper = any(hopper.serves(spec, device, dtype) for spec in experts.matrices.values())
        give_up("hopper" if on_hopper else "triton", "the experts' grouped GEMM", failure)


def _differences(layer: QuantizedLayer, experts: QuantizedExperts, k: int) -> dict[str, float]:
    device, dtype, down = layer.options.device, layer.options.dtype, experts.matrices["down_proj"]
    generator, count = torch.Generator(device).manual_seed(0), down.shape[0]
    found: dict[str, float] = {}
    busy = torch.linspace(0, count - 1, min(k + _BUSY_EXPERTS, count), device=device).round().int()
    trained = [layer.module.get_parameter("lora")] if down.lora_rank else []

    def results(
        run: Callable[..., Tensor], x: Tensor, chosen: Tensor, weights: Tensor, dy: Tensor
    ) -> list[Tensor]:
        with layer.using(list(experts.matrices.values())):
            y = run(x, chosen, weights)
        return [y, *torch.autograd.grad(y, [x, weights, *trained], dy)]

    for tokens in gemms.TOKEN_COUNTS[
        :: 2 if count <= 64 else 4
    ]:  # With many experts, the middle one is as few.
        x, dy = torch.randn((2, tokens, down.rows), generator=generator, dtype=dtype, device=device)
        # The dtypes are those of the fused router, so that no other kernel is compiled.
        draws = torch.rand((tokens, len(busy)), generator=generator, device=device).topk(k)
        inputs = x.requires_grad_(), busy[draws.indices], draws.values.requires_grad_(), dy
        ours, plain = (results(run, *inputs) for run in (experts, experts.in_pytorch()))
        names = "its output", "its input's gradient", "its weights' gradient"
        found |= {
            f"{name} at {tokens} tokens": difference(*pair)
            for name, *pair in zip(names, ours, plain, strict=False)
        }
        if trained:
            found |= gemms.lora_differences(experts.matrices.values(), ours[-1], plain[-1], tokens)
    return found
