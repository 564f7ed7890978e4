"""Held-out GSM8K loss after fine-tuning from each init, at each of several learning rates: on the weights
that it was trained on (Q + BA), and on the original ones (W + BA − B₀A₀), as `train export --base original` gives.

    python -m benchmarks.quality.finetune --gsm8k data/gsm8k --out finetune.json

Each loss is the mean of several runs, on different draws of the training windows: one run's loss varies by a
tenth or more of the gap. Every init and rate sees the same draws, with AdamW, clipping at 1, warm-up
and cosine decay. On a GPU the runs are the rows of one batch, since a model this small cannot fill it alone;
the defaults need about 50 GiB. On a CPU a run takes about 12 minutes on one core: choose some with --inits,
--rates and --draws, and give --dtype bfloat16 if the CPU multiplies in it. A later call adds to the same
--out, and repeats nothing that it holds.
"""

import copy
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_cosine_schedule_with_warmup

from benchmarks.environment import DEVICE, describe_machine
from benchmarks.quality.inits import (
    Init,
    argument_parser,
    gsm8k_text,
    load_model,
    peer_inits,
    prepared,
    windows_of,
)
from loftshard.base.console import Progress

WORST, IDEAL = "QLoRA", "16-bit LoRA"  # the ends of the gap
PEERS, OURS = (IDEAL, WORST, "PEFT LoftQ"), ("synthetic", "gsm8k")  # ours by their calibration, at 4 bits
BELOW_4_BITS = {"gsm8k-3": 3, "gsm8k-2": 2}  # calibrated on GSM8K, and trained at --low-rates
BASES = {"loss_by_rate": "Q + BA", "loss_by_rate_on_original": "W + ΔW"}  # by their keys in --out
ON_Q, ON_ORIGINAL = BASES
TARGET_SHARES = {"gsm8k": 0.85, "synthetic": 0.75}  # of the gap, on the original weights

# By init, rate and draw. A rate of 0 stands for the init itself.
Losses = dict[str, dict[float, list[float]]]


class ManyRuns(nn.Module):
    """A linear layer in which each row of the batch is a run: the inits in turn, each at every rate and draw."""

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
    model: Any,
    inits: Mapping[str, Init],
    rates: Sequence[float],
    train: Tensor,
    held_out: Tensor,
    dtype: torch.dtype,
) -> dict[str, Losses]:
    """For each base, the held-out losses after training on `train` [steps, draws, length]."""
    original, model, first = model, copy.deepcopy(model), next(iter(inits.values()))
    for parameter in model.parameters():  # RoPE's buffers stay in float32.
        parameter.data = parameter.data.to(dtype)
    slots = []
    for name, (_, a, b) in first.items():
        bases = torch.stack([init[name][0].to(dtype) for init in inits.values()])
        model.set_submodule(name, module := ManyRuns(bases, model.get_submodule(name).bias))
        slots += [(module, "a", a.shape), (module, "b", b.shape)]
    flat = torch.stack([torch.cat([f.flatten() for n in first for f in s[n][1:]]) for s in inits.values()])
    shape = (len(inits), len(rates), train.shape[1])
    # Each is [inits, draws, every A and B].
    adapters = [nn.Parameter(flat.unsqueeze(1).repeat(1, shape[2], 1)) for _ in rates]
    groups = [{"params": [adapter], "lr": rate} for adapter, rate in zip(adapters, rates, strict=True)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(train) // 20, len(train))

    def losses(windows: Tensor) -> Tensor:
        runs = torch.stack(list(adapters), dim=1).flatten(0, 2).to(dtype)
        pieces = runs.split([size.numel() for _, _, size in slots], dim=1)
        for (module, field, size), piece in zip(slots, pieces, strict=True):
            setattr(module, field, piece.unflatten(1, size))
        rows = windows.expand(*shape, -1).flatten(0, 2)
        pairs = zip(model(rows, use_cache=False).logits.unbind(), rows, strict=True)
        each = [nn.functional.cross_entropy(logits[:-1].float(), ids[1:]) for logits, ids in pairs]
        return torch.stack(each).view(shape)

    with Progress("Fine-tuning", len(train), "step") as progress:
        for windows in progress.track(train):
            losses(windows).sum().backward()
            for adapter in adapters:
                assert adapter.grad is not None
                adapter.grad /= adapter.grad.norm(dim=-1, keepdim=True).clamp(min=1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def held_out_losses() -> Losses:
        after = torch.stack([losses(window) for window in held_out]).mean(0).tolist()
        return {name: dict(zip(rates, row, strict=True)) for name, row in zip(inits, after, strict=True)}

    on_q = held_out_losses()
    for name in first:
        for base, (_, a, b) in zip(
            model.get_submodule(name).bases, (i[name] for i in inits.values()), strict=True
        ):
            base.copy_(original.get_submodule(name).weight - b @ a)
    return {ON_Q: on_q, ON_ORIGINAL: held_out_losses()}


def best_of(losses: Losses) -> dict[str, Tensor]:
    """Each init's draws at the rate with the least mean."""
    return {name: torch.tensor(min(by_rate.values(), key=mean)) for name, by_rate in losses.items()}


def print_tables(results: Mapping[str, Losses]) -> None:
    """The means, and the share of the gap: of the means, then of each draw at the same rates.

    Both tables measure against one gap, which starts at QLoRA as it is used: on Q.
    """
    ends, verdicts = best_of(results[ON_Q]), []
    for base, title in BASES.items():
        rates = sorted({rate for losses in results[base].values() for rate in losses})
        print(f"\n| {title} | Before |", *(f"{rate:g} |" for rate in rates[1:]), "Gap closed |")
        print("|---" * (len(rates) + 2) + "|")
        for name, best in best_of(results[base]).items():
            losses, share = results[base][name], ""
            if WORST in ends and IDEAL in ends:
                closed, gap = ends[WORST] - best, ends[WORST] - ends[IDEAL]
                whole = closed.mean() / gap.mean()
                share = f"{whole:.0%} ({', '.join(f'{each:.0%}' for each in closed / gap)})"
                if base == ON_ORIGINAL and name in TARGET_SHARES:
                    verdicts.append(
                        (f"{name} closes {TARGET_SHARES[name]:.0%}", whole >= TARGET_SHARES[name])
                    )
                if base == ON_ORIGINAL and BELOW_4_BITS.get(name) == 3:
                    verdicts.append((f"3 bits beat {WORST}'s 4", closed.mean() > 0))
            print(
                f"| {name} |",
                *(f"{mean(losses[r]):.4f} |" if r in losses else "|" for r in rates),
                share,
                "|",
            )
    for target, met in verdicts:
        print(f"Target on the original weights, {target}: {'met' if met else 'MISSED'}")


def earlier_results(path: Path, setting: str) -> dict[str, Losses]:
    stored = json.loads(path.read_text()) if path.exists() else {"setting": setting}
    if stored["setting"] != setting:
        sys.exit(
            f"{path} holds results for {stored['setting']}, and this is {setting}. Choose another --out."
        )
    return {
        base: {
            name: {float(r): loss for r, loss in row.items()} for name, row in stored.get(base, {}).items()
        }
        for base in BASES
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=120, help="each of one window")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 3e-3, 4e-3])
    parser.add_argument("--low-rates", type=float, nargs="+", default=[1e-4, 3e-4, 6e-4, 1e-3])
    parser.add_argument("--draws", type=int, default=3)
    usual = "float32" if DEVICE.type == "cpu" else "bfloat16"
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default=usual, help="of the model and its GEMMs"
    )
    every_init = (*PEERS, *OURS, *BELOW_4_BITS)
    parser.add_argument("--inits", "--starts", nargs="+", choices=every_init, default=every_init)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    setting = (
        f"{options.model}, rank {options.rank}, {options.steps} steps, {options.draws} draws, "
        f"{options.windows} held-out windows, {options.dtype}, {describe_machine()}"
    )
    results = earlier_results(options.out, setting)
    model, tokenizer = load_model(options.model)
    train = windows_of(gsm8k_text(options.gsm8k / "train.jsonl"), tokenizer, options.steps * options.draws)
    train = train.unflatten(0, (options.steps, options.draws))
    held_out = windows_of(gsm8k_text(options.gsm8k / "test.jsonl"), tokenizer, options.windows)
    peers = peer_inits(model, options.rank) if set(PEERS) & set(options.inits) else {}
    inits = {
        name: peers.get(name) or prepared(options, BELOW_4_BITS.get(name, 4), name.partition("-")[0])
        for name in options.inits
    }

    low = [name for name in inits if name in BELOW_4_BITS]
    turns = [
        (list(inits), [0.0]),
        ([name for name in inits if name not in low], options.rates),
        (low, options.low_rates),
    ]
    if DEVICE.type == "cpu":
        turns = [([name], [rate]) for names, rates in turns for name in names for rate in rates]
    for names, rates in turns:
        if any(rate not in results[ON_ORIGINAL].get(name, ()) for name in names for rate in rates):
            windows = train if any(rates) else train[:0, :1]
            for base, new in fine_tune(
                model, {n: inits[n] for n in names}, rates, windows, held_out, dtype
            ).items():
                for name, losses in new.items():
                    results[base].setdefault(name, {}).update(losses)
            options.out.write_text(json.dumps({"setting": setting, **results}, indent=1) + "\n")
    print(setting)
    print_tables(results)


if __name__ == "__main__":
    main()
