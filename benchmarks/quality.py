"""KL from the full model to each start, on held-out GSM8K and WikiText-2, beside PEFT's LoftQ.

python -m benchmarks.quality --gsm8k data/gsm8k --wikitext data/wiki.test.raw
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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
def divergence(model: Any, start: Start, windows: Tensor) -> float:
    """The mean over tokens of KL(full model ‖ start), in nats and in float32."""
    weights = {f"{name}.weight": base + b @ a for name, (base, a, b) in start.items()}
    total = 0.0
    for ids in windows.split(1 if DEVICE.type == "cpu" else 8):
        full = model(ids, use_cache=False).logits.log_softmax(-1)
        other = torch.func.functional_call(model, weights, ids, {"use_cache": False}).logits.log_softmax(-1)
        total += torch.nn.functional.kl_div(other, full, reduction="sum", log_target=True).item()
    return total / windows.numel()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw")
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)
    texts = {
        "GSM8K": windows_of(gsm8k_text(options.gsm8k / "test.jsonl"), tokenizer, options.windows),
        "WikiText-2": windows_of(options.wikitext.read_text(encoding="utf-8"), tokenizer, options.windows),
    }
    peers = peer_starts(model, options.rank)
    peft = {text: divergence(model, peers["PEFT LoftQ"], windows) for text, windows in texts.items()}

    def row(label: str, start: Start, targets: dict[str, float]) -> None:
        kl = {text: divergence(model, start, windows) for text, windows in texts.items()}
        shares = {text: kl[text] / peft[text] for text in texts}
        reached = {**shares, "outright": kl["GSM8K"]}
        verdict = "met" if all(reached[key] <= most for key, most in targets.items()) else "MISSED"
        cells = " | ".join(f"{kl[text]:.4f} ({shares[text]:.2f}×)" for text in texts)
        print(f"| {label} | {cells} | {verdict if targets else ''} |", flush=True)

    print(
        f"{options.model}, rank {options.rank}, {options.windows} windows of each text. {describe_machine()}"
    )
    print("| Start | GSM8K | WikiText-2 | Target |\n|---|---|---|---|")
    for name in ("QLoRA", "PEFT LoftQ"):
        row(name, peers[name], {})
    for bits, calibration, targets in CASES:
        row(f"{bits:g} bits, {calibration}", prepared(options, bits, calibration), targets)


if __name__ == "__main__":
    main()
