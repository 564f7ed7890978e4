"""KL from the full model to each init, on held-out GSM8K and WikiText-2, beside PEFT's LoftQ.

python -m benchmarks.quality.kl --gsm8k data/gsm8k --wikitext data/wiki.test.raw
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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

Weights = dict[str, Tensor]  # by the parameter's name

# Bits, calibration, and the most KL that is aimed for: as a share of PEFT's on each text, or on GSM8K outright.
CASES: tuple[tuple[float, str, dict[str, float]], ...] = (
    (4, "none", {}),
    (4, "synthetic", {"GSM8K": 0.5, "WikiText-2": 0.5}),
    (4, "gsm8k", {"GSM8K": 0.15, "WikiText-2": 0.5}),
    (3, "gsm8k", {"GSM8K": 1.0}),
    (2.5, "gsm8k", {}),
    (2, "synthetic", {}),
    (2, "gsm8k", {"outright": 0.7}),
)


@torch.no_grad()
def divergences(model: Any, inits: Mapping[str, Weights], windows: Tensor) -> dict[str, float]:
    """For each init, the mean over tokens of KL(full model ‖ init), in nats and in float32."""
    totals = dict.fromkeys(inits, 0.0)
    for ids in windows.split(1 if DEVICE.type == "cpu" else 8):
        full = model(ids, use_cache=False).logits.log_softmax(-1)
        for name, weights in inits.items():
            other = torch.func.functional_call(model, weights, ids, {"use_cache": False}).logits.log_softmax(
                -1
            )
            totals[name] += torch.nn.functional.kl_div(other, full, reduction="sum", log_target=True).item()
    return {name: total / windows.numel() for name, total in totals.items()}


def effective_weights(init: Init) -> Weights:
    return {f"{name}.weight": base + b @ a for name, (base, a, b) in init.items()}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--bits", type=float, nargs="+", help="only the cases at these widths")
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)
    texts = {
        "GSM8K": windows_of(gsm8k_text(options.gsm8k / "test.jsonl"), tokenizer, options.windows),
        "WikiText-2": windows_of(options.wikitext.read_text(encoding="utf-8"), tokenizer, options.windows),
    }
    peers = peer_inits(model, options.rank)
    inits, aims = {name: effective_weights(peers[name]) for name in ("QLoRA", "PEFT LoftQ")}, {}
    for bits, calibration, targets in CASES:
        if not options.bits or bits in options.bits:
            label = f"{bits:g} bits, {calibration}"
            inits[label], aims[label] = effective_weights(prepared(options, bits, calibration)), targets
    kl = {text: divergences(model, inits, windows) for text, windows in texts.items()}

    print(
        f"{options.model}, rank {options.rank}, {options.windows} windows of each text. {describe_machine()}"
    )
    print("| Init | GSM8K | WikiText-2 | Target |\n|---|---|---|---|")
    for label in inits:
        shares = {text: kl[text][label] / kl[text]["PEFT LoftQ"] for text in texts}
        reached, targets = {**shares, "outright": kl["GSM8K"][label]}, aims.get(label, {})
        verdict = "met" if all(reached[key] <= most for key, most in targets.items()) else "MISSED"
        cells = " | ".join(f"{kl[text][label]:.4f} ({shares[text]:.2f}×)" for text in texts)
        print(f"| {label} | {cells} | {verdict if targets else ''} |")


if __name__ == "__main__":
    main()
