"""The KL of our 4-bit GGUF files, beside llama-quantize's with an importance matrix from the same text.

    python -m benchmarks.quality.gguf_kl --calibration gsm8k/train.jsonl --held-out gsm8k/test.jsonl --out FILE

Both sides start from our BF16 file of the untrained model, keep the embeddings in Q8_0, and have every other
matrix in the type that is compared. llama-perplexity measures both against the BF16 file. It needs the llama.cpp
that `make test` installs.

Each result is saved as it comes, and replaces that type's in --out.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq

PROGRAMS = Path(sys.prefix) / "llama.cpp" / "bin"
WINDOW = 512
TYPES = ("IQ4_NL", "Q4_0")


def llama(program: str, *arguments: object) -> str:
    done = subprocess.run(
        [PROGRAMS / f"llama-{program}", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise click.ClickException(done.stderr[-2000:])
    return done.stdout + done.stderr


def problems(path: Path, tokenizer: Any, tokens: int) -> list[str]:
    """GSM8K's first problems with their answers, up to that many tokens."""
    texts = []
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        texts.append(f"{row['question']}\n{row['answer']}")
        tokens -= len(tokenizer(texts[-1])["input_ids"]) + 1
        if tokens <= 0:
            break
    return texts


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--calibration", type=Path, required=True)
@click.option("--held-out", type=Path, required=True)
@click.option("--calibration-windows", default=16)
@click.option("--held-out-windows", default=16)
@click.option("--quant", "quants", multiple=True, default=TYPES, type=click.Choice(TYPES))
@click.option("--threads", default=1)
@click.option("--out", type=Path, required=True)
def main(
    model: str,
    calibration: Path,
    held_out: Path,
    calibration_windows: int,
    held_out_windows: int,
    quants: tuple[str, ...],
    threads: int,
    out: Path,
) -> None:
    with TemporaryDirectory() as folder:
        work = Path(folder)
        shards = run_loftq(
            LoftqSettings(model=model, bits=16, rank=0, calibration="none", out=work / "shards")
        )
        tokenizer, tokens = load_tokenizer(shards), calibration_windows * WINDOW
        texts = problems(calibration, tokenizer, tokens)
        (work / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        (work / "train.txt").write_text(tokenizer.eos_token.join(texts), encoding="utf-8")
        tests = problems(held_out, tokenizer, (held_out_windows + 1) * WINDOW)
        (work / "test.txt").write_text("\n\n".join(tests), encoding="utf-8")

        def ours(quant: str, **settings: object) -> Path:
            written = export(ExportSettings(shards, format="gguf", quant=quant, out=work / quant, **settings))
            return next(written.glob("*.gguf"))

        full, common = ours("bf16"), ("-c", WINDOW, "-b", WINDOW, "-t", threads)
        imatrix, logits = work / "imatrix.gguf", ("--kl-divergence-base", work / "logits")
        text = ("-f", work / "train.txt", "--parse-special")
        llama("imatrix", "-m", full, *text, "-o", imatrix, "--no-ppl", *common)
        llama(
            "perplexity", "-m", full, "-f", work / "test.txt", "--chunks", held_out_windows, *logits, *common
        )

        def measured(path: Path) -> dict[str, float]:
            log = llama("perplexity", "-m", path, *logits, "--kl-divergence", *common)
            mean, error = re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", log).groups()
            return {"kl": float(mean), "standard_error": float(error), "bytes": path.stat().st_size}

        for quant in quants:
            theirs, start = work / "theirs.gguf", time.process_time()
            our_file = ours(quant.lower(), calibration=str(work / "train.jsonl"), calibration_tokens=tokens)
            seconds = round(time.process_time() - start)
            options = ("--pure", "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0")
            llama("quantize", "--imatrix", imatrix, *options, full, theirs, quant, threads)
            sizes = {"calibration_tokens": tokens, "scored_tokens": held_out_windows * (WINDOW // 2 - 1)}
            sides = {
                "ours": measured(our_file) | {"cpu_seconds": seconds},
                "llama-quantize": measured(theirs),
            }
            record(out, quant, {"model": model, **sizes, **sides})


def record(out: Path, quant: str, result: dict[str, Any]) -> None:
    document = json.loads(out.read_bytes()) if out.exists() else {"raw": {}}
    document["raw"][quant] = result
    document["columns"] = [
        "Type",
        "Calibration tokens",
        "Scored tokens",
        "loftshard",
        "`llama-quantize`",
        "Ratio",
    ]
    document["rows"] = []
    for name, each in document["raw"].items():
        ours, theirs = each["ours"]["kl"], each["llama-quantize"]["kl"]
        counts = [f"{each[key]:,}" for key in ("calibration_tokens", "scored_tokens")]
        document["rows"].append([name, *counts, f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}"])
    out.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
