"""Fine-tune a model on GSM8K through the real commands, and score its exports: held-out loss and exact match.

    python -m benchmarks.quality.task --gsm8k data/gsm8k --out task.json

Every method goes through `prep` and `train`, so all see the same batches. 16-bit LoRA is `--bits 16`. QLoRA is the
same on weights that bitsandbytes has rounded to NF4, which is what its layers multiply by. Each run is scored in
transformers, on the weights that it was trained on (`--format merged`) and on the original ones (`--format peft
--base original`). The loss covers the answers' tokens. A greedy answer is right if the number after #### is.

It is meant for a GPU. Nothing is timed, so --jobs methods share it. A later call adds to the same --out, and
repeats nothing that it holds.
"""

import argparse
import json
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.environment import DEVICE, describe_machine
from benchmarks.quality.inits import linear_layers, load_model, nf4_rounded
from benchmarks.quality.real_model import command
from loftshard.base.atomic import atomic_file
from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.cache import tokenize

DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
UNTRAINED, QLORA = "untrained", "QLoRA"
BITS = {
    "16-bit LoRA": 16,
    QLORA: 16,
    "4-bit": 4,
    "3-bit": 3,
    "2-bit": 2,
}  # ours are calibrated on GSM8K train
BASES = {"on_quantized": "on Q", "on_original": "on the original"}
SFT_FLAGS = "--epochs 1 --batch-size 4 --seq-len 1024 --recompute none"
_FINAL_NUMBER = re.compile(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)")
_LOSS_BATCH = 16
_ROUND_TOKENS = 64

Example = tuple[Tensor, int]  # its tokens, and where the answer begins
Scores = dict[str, Any]


def final_number(text: str) -> float | None:
    found = _FINAL_NUMBER.search(text)
    return float(found[1].replace(",", "")) if found else None


def held_out_examples(path: Path, tokenizer_folder: Path) -> list[Example]:
    """Encoded as `train` encodes its data, without what a template puts after the stop token."""
    data = tokenize(str(path), tokenizer_folder, DataSettings())
    encoded = (data.sequences(index)[0] for index in range(len(data)))
    labelled = ((ids, supervised.nonzero()[0]) for ids, supervised in encoded)
    return [(torch.tensor(ids[: labels[-1] + 1].tolist()), int(labels[0])) for ids, labels in labelled]


def answer_loss(model: Any, examples: list[Example]) -> float:
    total = 0.0
    for start in range(0, len(examples), _LOSS_BATCH):
        batch = examples[start : start + _LOSS_BATCH]
        inputs = pad_sequence([ids for ids, _ in batch], batch_first=True).to(DEVICE)
        for logits, (ids, answer) in zip(model(inputs, use_cache=False).logits, batch, strict=True):
            predicted = logits[answer - 1 : len(ids) - 1].float()
            total += torch.nn.functional.cross_entropy(
                predicted, ids[answer:].to(DEVICE), reduction="sum"
            ).item()
    return total / sum(len(ids) - answer for ids, answer in examples)


def greedy_answers(model: Any, prompts: list[Tensor], options: argparse.Namespace) -> list[Tensor]:
    """In rounds of a few tokens, each with only the unfinished answers: a batch would wait for its longest."""
    texts, unfinished = list(prompts), list(range(len(prompts)))
    stops = torch.tensor(model.generation_config.eos_token_id)
    for done in range(0, options.max_new_tokens, _ROUND_TOKENS):
        new_tokens = min(_ROUND_TOKENS, options.max_new_tokens - done)
        waiting, unfinished = sorted(unfinished, key=lambda index: -len(texts[index])), []
        while waiting:
            size = max(options.cache_tokens // (len(texts[waiting[0]]) + new_tokens), 1)
            batch, waiting = waiting[:size], waiting[size:]
            inputs, mask = (
                pad_sequence(rows, batch_first=True, padding_side="left").to(DEVICE)
                for rows in ([texts[i] for i in batch], [torch.ones_like(texts[i]) for i in batch])
            )
            outputs = model.generate(
                inputs, attention_mask=mask, do_sample=False, max_new_tokens=new_tokens, pad_token_id=0
            )
            for index, output in zip(batch, outputs[:, inputs.shape[1] :].cpu(), strict=True):
                running = torch.isin(output, stops).cumsum(0) == 0
                texts[index] = torch.cat([texts[index], output[running]])
                if running.all():
                    unfinished.append(index)
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def right_answers(
    model: Any, tokenizer: Any, examples: list[Example], options: argparse.Namespace
) -> list[bool]:
    outputs, right = greedy_answers(model, [ids[:answer] for ids, answer in examples], options), []
    for output, (ids, answer) in zip(outputs, examples, strict=True):
        given, wanted = (final_number(tokenizer.decode(tokens)) for tokens in (output, ids[answer:]))
        right.append(wanted is not None and given == wanted)
    return right


@torch.no_grad()
def score(
    options: argparse.Namespace, shards: Path, weights: str | Path, adapter: Path | None = None
) -> Scores:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(weights, dtype=DTYPE).to(DEVICE)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
        model.generation_config = GenerationConfig.from_pretrained(adapter)
    examples = held_out_examples(options.gsm8k / "test.jsonl", shards)[: options.problems]
    right = right_answers(model, AutoTokenizer.from_pretrained(shards), examples, options)
    scores = {
        "loss": answer_loss(model, examples),
        "exact_match": sum(right) / len(right),
        "right": "".join(str(int(each)) for each in right),  # for paired comparisons
    }
    del model
    if DEVICE.type != "cpu":  # Other jobs share the GPU.
        torch.accelerator.empty_cache()
    return scores


def prepare(options: argparse.Namespace, method: str) -> Path:
    """The method's shards. `prep` reuses what an earlier call left."""
    folder, source = options.work / Path(options.model).name / method.replace(" ", "-"), options.model
    if method == QLORA:
        source = folder / "nf4"
        model, tokenizer = load_model(options.model)
        for linear in linear_layers(model).values():
            linear.weight.copy_(nf4_rounded(linear.weight))
        model.bfloat16().save_pretrained(source)
        tokenizer.save_pretrained(source)
    flags = f"run default --world-size 1 --bits {BITS.get(method, 16)} --rank {options.rank}"
    data = ("--calibration", options.gsm8k / "train.jsonl")
    command("prep", flags, "--model", source, *data, "--out", folder / "shards")
    return folder / "shards"


def measure(options: argparse.Namespace, method: str, rates: list[float]) -> dict[str, Scores]:
    """The scores by learning rate and base."""
    shards, scores = prepare(options, method), {}
    if method == UNTRAINED:
        return {"0": {"on_original": score(options, shards, options.model)}}
    for rate in rates:
        run, merged, adapter = (shards.with_name(f"{part}-{rate:g}") for part in ("run", "merged", "adapter"))
        shutil.rmtree(run, ignore_errors=True)
        data = ("--shards", shards, "--data", options.gsm8k / "train.jsonl")
        command("train", f"{options.train_flags} --lr {rate} --save-every 0", *data, "--out", run)
        trained = ("--shards", shards, "--run", run)
        command("train", "export --format merged --base quantized", *trained, "--out", merged)
        command("train", "export --format peft --base original", *trained, "--out", adapter)
        scores[f"{rate:g}"] = {
            "on_quantized": score(options, shards, merged),
            "on_original": score(options, shards, options.model, adapter),
        }
        shutil.rmtree(merged)
    return scores


def print_table(results: dict[str, dict[str, Scores]]) -> None:
    def cells(scores: Scores | None) -> str:
        if scores is None:
            return "| |"
        share = scores["exact_match"]
        error = (share * (1 - share) / len(scores["right"])) ** 0.5
        return f"{scores['loss']:.4f} | {share:.1%} ± {error:.1%} |"

    print("| Method | lr |", *(f"Loss {title} | Exact match {title} |" for title in BASES.values()))
    print("|---" * (2 + 2 * len(BASES)) + "|")
    for method in (UNTRAINED, *BITS):
        for rate, by_base in results.get(method, {}).items():
            print(f"| {method} | {rate} |", *(cells(by_base.get(base)) for base in BASES))
    print("± is one standard error over the problems.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B", help="a dense model with nn.Linear layers")
    add("--gsm8k", type=Path, required=True, help="a folder with train.jsonl and test.jsonl")
    add("--methods", nargs="+", choices=(*BITS, UNTRAINED), default=(*BITS, UNTRAINED))
    add("--rank", type=int, default=16)
    add("--rates", type=float, nargs="+", default=[2e-4, 6e-4])
    add("--train-flags", default=SFT_FLAGS)
    add("--problems", type=int, default=1319, help="of the test set, from its start")
    add("--max-new-tokens", type=int, default=320)
    add("--cache-tokens", type=int, default=32768, help="in a batch of answers: 6 GiB for the default model")
    add("--jobs", type=int, default=3)
    add("--work", type=Path, default=Path("out/task"), help="keeps the shards, runs and adapters")
    add("--out", type=Path, required=True)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    setting = (
        f"{options.model}, rank {options.rank}, {options.train_flags}, {options.problems} problems, "
        f"{options.max_new_tokens} new tokens, {describe_machine()}"
    )
    stored = (
        json.loads(options.out.read_text()) if options.out.exists() else {"setting": setting, "scores": {}}
    )
    if stored["setting"] != setting:
        sys.exit(f"{options.out} holds results for {stored['setting']}, not {setting}. Choose another --out.")
    results, jobs = stored["scores"], {}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for method in options.methods:
            rates = [0.0] if method == UNTRAINED else options.rates
            if missing := [rate for rate in rates if f"{rate:g}" not in results.get(method, ())]:
                jobs[pool.submit(measure, options, method, missing)] = method
        for job in as_completed(jobs):
            if not job.exception():  # One method's failure must not lose the others' results.
                results.setdefault(jobs[job], {}).update(job.result())
                with atomic_file(options.out) as temporary:
                    temporary.write_text(json.dumps(stored, indent=1) + "\n")
    print(setting)
    print_table(results)
    for job in jobs:
        job.result()


if __name__ == "__main__":
    main()
