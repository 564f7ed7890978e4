"""Check the cross-entropy kernel against PyTorch's."""

import torch

from loftshard.model.compute import ModelOptions
from loftshard.model.head import Head
from loftshard.model.proof import gemms
from loftshard.model.proof.verdicts import beyond, difference, give_up, verdict

_TOKENS = 5


def prove_head(head: Head, options: ModelOptions) -> None:
    """Set the kernels aside if it fails."""
    from loftshard.kernels.cross_entropy import cross_entropy_in_place

    device, dtype, transform = options.device, options.dtype, head.transform
    if transform is None:
        return

    def check() -> str | None:
        generator = torch.Generator(device).manual_seed(0)
        logits = 3 * torch.randn(
            (_TOKENS, head.out_features), generator=generator, dtype=dtype, device=device
        )
        targets = torch.linspace(0, head.out_features - 1, _TOKENS, device=device).long()
        with torch.inference_mode(False), torch.enable_grad():
            leaf = logits.float().clone().requires_grad_()
            expected = torch.nn.functional.cross_entropy(transform(leaf), targets.clone(), reduction="none")
            (gradient,) = torch.autograd.grad(expected.sum(), leaf)
        losses = cross_entropy_in_place(logits, targets, transform.scale, transform.cap, differentiate=True)
        found = {
            "the loss": difference(losses[None], expected[None]),
            "its gradient": difference(logits, gradient),
        }
        return beyond(found, gemms.limit(dtype, None))

    if failure := verdict(device, f"the loss of {head.out_features} logits in {dtype}, {transform}", check):
        give_up("triton", "the cross-entropy kernel", failure)
