"""Held-out GSM8K loss after fine-tuning from each start, at each of several learning rates.

    python -m benchmarks.quality_finetune --gsm8k data/gsm8k

Every run sees the same windows in the same order, with AdamW, clipping at 1, warm-up and cosine decay.
The runs share one process, as the rows of one batch: a model this small cannot fill a GPU alone.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import get_cosine_schedule_with_warmup

from benchmarks.quality_starts import (
    DEVICE,
    Start,
    argument_parser,
    describe_machine,
    gsm8k_text,
    load_model,
    peer_starts,
    prepared,
    windows_of,
)

DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
TARGET_SHARE = 0.6


class ManyRuns(nn.Module):
    """A linear layer in which each row of the batch is a run: the starts in turn, each at every rate."""

    a: Tensor  # [runs, r, columns]
    b: Tensor  # [runs, rows, r]

    def __init__(self, bases: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bases, self.bias = bases, bias

    def forward(self, inputs: Tensor) -> Tensor:
        frozen = inputs.reshape(len(self.bases), -1, inputs.shape[-1]) @ self.bases.mT
        outputs = frozen.view(*inputs.shape[:2], -1).baddbmm(inputs @ self.a.mT, self.b.mT)
        return outputs if self.bias is None else outputs + self.bias


def fine_tune(
    model: Any, starts: Mapping[str, Start], rates: Sequence[float], train: Tensor, held_out: Tensor
) -> dict[str, list[float]]:
    """For each start, the held-out loss before training, then after it at each rate."""
    model, first = copy.deepcopy(model), next(iter(starts.values()))
    for parameter in model.parameters():  # RoPE's buffers stay in float32.
        parameter.data = parameter.data.to(DTYPE)
    slots = []
    for name, (_, a, b) in first.items():
        bases = torch.stack([start[name][0].to(DTYPE) for start in starts.values()])
        model.set_submodule(name, module := ManyRuns(bases, model.get_submodule(name).bias))
        slots += [(module, "a", a.shape), (module, "b", b.shape)]
    flat = torch.stack([torch.cat([f.flatten() for n in first for f in s[n][1:]]) for s in starts.values()])
    adapters = [nn.Parameter(flat.clone()) for _ in rates]  # each [starts, every A and B]
    groups = [{"params": [adapter], "lr": rate} for adapter, rate in zip(adapters, rates, strict=True)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(train) // 20, len(train))

    def losses(window: Tensor) -> Tensor:
        runs = torch.stack(list(adapters), dim=1).flatten(0, 1).to(DTYPE)
        pieces = runs.split([shape.numel() for _, _, shape in slots], dim=1)
        for (module, field, shape), piece in zip(slots, pieces, strict=True):
            setattr(module, field, piece.unflatten(1, shape))
        logits = model(window.expand(len(runs), -1), use_cache=False).logits
        each = [nn.functional.cross_entropy(run[:-1].float(), window[1:]) for run in logits.unbind()]
        return torch.stack(each).view(len(starts), len(rates))

    @torch.no_grad()
    def evaluate() -> Tensor:
        return torch.stack([losses(window) for window in held_out]).mean(0)

    before = evaluate()[:, :1]
    for window in tqdm(train, "Fine-tuning", mininterval=5):
        losses(window).sum().backward()
        for adapter in adapters:
            assert adapter.grad is not None
            adapter.grad /= adapter.grad.norm(dim=1, keepdim=True).clamp(min=1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return dict(zip(starts, torch.cat([before, evaluate()], dim=1).tolist(), strict=True))


def print_table(results: Mapping[str, list[float]], rates: Sequence[float]) -> None:
    best = {name: min(losses[1:]) for name, losses in results.items()}
    print("| Start | Before |", *(f"{rate:g} |" for rate in rates), "Gap closed |")
    print("|---" * (len(rates) + 3) + "|")
    for name, losses in results.items():
        share = (best["QLoRA"] - best[name]) / (best["QLoRA"] - best["16-bit LoRA"])
        print(f"| {name} |", *(f"{loss:.4f} |" for loss in losses), f"{share:.0%} |", flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=120, help="each of one window")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3])
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)
    train = windows_of(gsm8k_text(options.gsm8k / "train.jsonl"), tokenizer, options.steps)
    held_out = windows_of(gsm8k_text(options.gsm8k / "test.jsonl"), tokenizer, options.windows)
    starts = peer_starts(model, options.rank)
    starts |= {f"4 bits, {kind}": prepared(options, 4, kind) for kind in ("synthetic", "gsm8k")}
    print(f"{options.model}, rank {options.rank}, {options.steps} steps. {describe_machine()}")
    print_table(fine_tune(model, starts, options.rates, train, held_out), options.rates)
    print(f"Target: {TARGET_SHARE:.0%} of the gap from QLoRA to 16-bit LoRA, each at its best rate.")


if __name__ == "__main__":
    main()
