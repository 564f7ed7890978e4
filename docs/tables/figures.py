"""Tables of figures, from benchmarks/results/.

To add one, write a function under `@table` that yields the header and then each row, and name it in a page.
A results file that already has `columns` and `rows` needs no function.
"""

import json
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
Rows = Iterator[list[Any]]
TABLES: dict[str, Callable[..., Rows]] = {}


def table(function: Callable[..., Rows]) -> Callable[..., Rows]:
    TABLES[function.__name__] = function
    return function


def figure_table(request: str) -> list[list[Any]]:
    """`request` is a results file's name, or a function's name followed by its arguments."""
    name, *arguments = request.split()
    if name.endswith(".json"):
        stored = _read(name)
        return [stored["columns"], *stored["rows"]]
    return list(TABLES[name](*arguments))


def _read(name: str) -> Any:
    return json.loads((RESULTS / name).read_text(encoding="utf-8"))


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


# The training step

_SHAPES = {
    "llama-8b": "Llama-3-8B",
    "llama-70b": "Llama-3-70B",
    "olmo2-7b": "OLMo-2-7B",
    "phi4-14b": "Phi-4",
    "gemma3-4b": "Gemma-3-4B",
    "gemma4-e4b": "Gemma-4-E4B",
    "gemma4-12b": "Gemma-4-12B",
    "qwen3.5-9b": "Qwen3.5-9B",
    "glm4.7-flash-12": "GLM-4.7-Flash, 12 layers",
    "gpt-oss-20b": "gpt-oss-20b",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "qwen3-235b-a22b": "Qwen3-235B-A22B",
    "deepseek-v3": "DeepSeek-V3",
}
_HEADLINE = ("Llama-3-8B", "Llama-3-8B, `--compute int8`", "OLMo-2-7B", "Gemma-4-12B", "Qwen3-30B-A3B")


def _cells(run: Any) -> list[str]:
    return [f"{run['tokens_per_second']:,}", _gib(run["peak_memory_bytes"])] if run else ["", ""]


def _label(run: Any) -> str:
    """The shape, and what differs from 2×2048 tokens with the default options."""
    size, _, *more = run["case"].split(", ")
    flags = [f"`--{k.replace('_', '-')} {v}`" for k, v in run["options"].items() if k != "timed_steps"]
    sizes = [] if size == "2x2048" else [f"{size.replace('x', '×')} tokens"]
    return ", ".join([_SHAPES[run["shape"]], *flags, *sizes, *more])


@table
def step(card: str) -> Rows:
    runs = _read(f"step-{card}.json")["steps"]
    peers = {(run["shape"], run["case"]): run for run in runs if run["stack"] == "Unsloth"}
    ours = [run for run in runs if run["stack"] == "ours"]
    yield ["Model", "Recomputed", "Tokens/s", "Peak memory", "Unsloth's tokens/s", "Its peak memory", "Ratio"]
    for run in sorted(ours, key=lambda run: (list(_SHAPES).index(run["shape"]), _label(run))):
        peer = None if "lora_dropout" in run["options"] else peers.get((run["shape"], run["case"]))
        ratio = f"{run['tokens_per_second'] / peer['tokens_per_second']:.2f}×" if peer else ""
        yield [_label(run), run["case"].split(", ")[1].split()[1], *_cells(run), *_cells(peer), ratio]


@table
def step_headline() -> Rows:
    yield ["Model", "Tokens/s", "Peak memory", "Speed against Unsloth"]
    for label, recomputed, speed, peak, *_, ratio in step("h100"):
        if label in _HEADLINE and recomputed == "all":
            yield [label, speed, peak, ratio or "not measured"]
    for label, gpu, *_, speed, peak, share in many_ranks():
        if label in ("Qwen3-30B-A3B", "DeepSeek-V3"):
            speed += f", {share} of one GPU's" if share else ""
            yield [f"{label}, each of 8 simulated {gpu}s", speed, peak, ""]


@table
def first_step() -> Rows:
    yield ["Kernels", "Data read", "Model loaded", "First step done"]
    for run in _read("first-step-h100.json")["launch_seconds"]:
        label = {"cold": "Compiled and checked", "warm": "From the cache"}[run["caches"]]
        yield [label, *(f"{run[key]} s" for key in ("data_read", "loaded", "first_step"))]


@table
def step_peft() -> Rows:
    labels = {
        "PEFT + bitsandbytes": "With Liger, and no ZeRO",
        "PEFT + bitsandbytes + ZeRO-3, as usual": "Under ZeRO-3, as usually set up",
        "PEFT + bitsandbytes + ZeRO-3, tuned": "Under ZeRO-3, with Liger and the adapters kept gathered",
    }
    yield ["PEFT + bitsandbytes", "Tokens/s", "Peak memory"]
    for run in _read("peft-h100.json")["steps"]:
        yield [labels[run["stack"]], *_cells(run)]


@table
def gemm() -> Rows:
    cases: dict[tuple[str, str], dict[int, str]] = {}
    for run in _read("gemm-h100.json")["gemms"]:
        case = f"{run['rows']}×{run['columns']}", "input gradient" if run["backward"] else "forward"
        cases.setdefault(case, {})[run["tokens"]] = f"{run['cublas_us'] / run['ours_us']:.2f}"
    yield ["Matrix", "Direction", *(f"{tokens:,}" for tokens in next(iter(cases.values())))]
    for case, ratios in cases.items():
        yield [*case, *ratios.values()]


@table
def prefixes() -> Rows:
    labels = {
        "agent": "16 examples of 3,000 shared tokens and 500 of their own",
        "dpo": "4 pairs with a prompt of 1,500 tokens and answers of 250",
        "chat": "A chat of ten answers, whose template drops earlier reasoning",
        "nothing": "8 texts of 1,024 tokens that share nothing",
    }
    runs = {(run["shape"], run["case"]): run for run in _read("prefixes-h200.json")["steps"]}
    yield [
        "Model",
        "A step",
        "Examples/s, not shared",
        "Shared",
        "Ratio",
        "Peak memory, not shared",
        "Shared",
    ]
    for shape, kind in product(_SHAPES, labels):
        if (shape, f"{kind}, shared") in runs:
            both = runs[shape, f"{kind}, not shared"], runs[shape, f"{kind}, shared"]
            speeds, peaks = (
                (f"{run['examples_per_second']:.1f}" for run in both),
                (_cells(run)[1] for run in both),
            )
            yield [_SHAPES[shape], labels[kind], *speeds, f"{both[1]['gain']:.2f}×", *peaks]


@table
def many_ranks() -> Rows:
    layers = "Layers recomputed", "Kept gathered"
    speeds = "Tokens/s per GPU", "Peak memory", "Of one rank's speed"
    yield ["Model", "GPU", "Link", "Each rank's tokens", *layers, *speeds]
    for card in ("H200", "H100"):
        runs = _read(f"ranks-{card.lower()}.json")["steps"]
        for run in (run for run in runs if run.get("simulated")):
            options = run["options"]
            alone = [each for each in runs if each["shape"] == run["shape"] and "simulated" not in each]
            alone = [each for each in alone if each["case"] == run["case"]] or alone
            yield [
                _SHAPES[run["shape"]],
                f"{card}, held to {options['gpu_gib']} GiB" if "gpu_gib" in options else card,
                f"{options.get('link', 330)} GB/s",
                run["case"].split(",")[0].replace("x", "×"),
                run["recomputed_layers"],
                run["kept_gathered_layers"],
                *_cells(run),
                f"{run['tokens_per_second'] / alone[0]['tokens_per_second']:.2f}" if alone else "",
            ]


@table
def decode() -> Rows:
    yield ["Model", "Batch", "New tokens", "Tokens/s", "A step"]
    for run in _read("decode-h100.json")["decodes"]:
        shape, size = run["row"].split(":")
        yield [_SHAPES[shape], *size.split("x"), f"{run['tokens_per_second']:,}", f"{run['step_ms']:.1f} ms"]


@table
def grpo_step() -> Rows:
    runs = _read("grpo-step-h200.json")["steps"]
    yield ["Stack", "A step", "Peak memory", "Times as long"]
    for run in runs:
        batching = ", with continuous batching and CUDA graphs" if run["trl_options"] else ""
        label = f"TRL 1.15 with bitsandbytes{batching}" if run["stack"] == "trl" else "loftshard"
        ratio = run["step_seconds"] / runs[0]["step_seconds"]
        yield [label, f"{run['step_seconds']:.1f} s", f"{run['peak_gib']} GiB", f"{ratio:.1f}"]


@table
def long_context() -> Rows:
    memory = "Peak allocated", "Estimated", "Reserved", "Pinned RAM"
    yield ["Tokens", "GPU", "Layers", "Examples", "Offloaded", *memory, "Step"]
    for run in _read("long-context-h200.json")["cases"]:
        sizes = (
            run[key] for key in ("peak_memory_bytes", "planned_bytes", "peak_reserved_bytes", "pinned_bytes")
        )
        counts = run["layers"], run["tokens"] // run["example_tokens"], run["offloaded"]
        yield [f"{run['tokens']:,}", _gpu_limit(run), *counts, *map(_gib, sizes), f"{run['seconds']:.1f} s"]


def _gpu_limit(run: Any) -> str:
    return f"{run['case'].split('gpu_gib=')[1].split(',')[0]} GiB"


@table
def badam() -> Rows:
    results = _read("badam-h100.json")
    yield ["Stack", "Step", "Block switch", "Switching, every 100 steps", "Tokens/s", "Peak memory per rank"]
    for label, name, peak in (
        ("loftshard", "ours", "peak_gib"),
        ("The `badam` package 1.4, ZeRO-3", "badam package", "peak_gib_in_middle_layers"),
    ):
        run = results[name]
        times = f"{run['step_ms']:,.0f} ms", f"{run['switch_ms']:,.0f} ms", f"{run['switch_share']:.1%}"
        yield [label, *times, f"{run['tokens_per_second']:,}", f"{run[peak]:.2f} GiB"]
    peak = results["ours, two ranks on the card"]["peak_gib"]
    yield ["loftshard, two ranks sharing the GPU (four steps across a switch)", *[""] * 4, f"{peak:.2f} GiB"]


# Quality

_INITS = {
    "16-bit LoRA": "16-bit LoRA",
    "QLoRA": "QLoRA (bitsandbytes)",
    "PEFT LoftQ": "PEFT's LoftQ, 1 iteration",
    "none": "loftshard, `--calibration none`",
    "synthetic": "loftshard, default (no data)",
    "gsm8k": "loftshard, calibrated on GSM8K train",
}


@table
def kl() -> Rows:
    texts = ("GSM8K", "WikiText-2")
    yield ["Bits", "Method", *texts]
    for run in _read("quality.json")["rows"]:
        shares = {text: f" ({share:.2f}×)" for text, share in run["kl_over_peft"].items()}
        yield [run["bits"], _INITS[run["init"]], *(f"{run['kl'][t]:.3f}{shares.get(t, '')}" for t in texts)]


def _short_rate(rate: str) -> str:
    return f"{float(rate):.0e}".replace("e-0", "e-")


def _best_rate(by_rate: dict[str, list[float]]) -> str:
    return min(by_rate, key=lambda rate: mean(by_rate[rate]))


def _gap_closed(results: Any, draws: list[float]) -> str:
    """From QLoRA on Q to 16-bit LoRA, each at its best rate: of the means, and then of each draw."""
    worst, ideal = (
        min(results["loss_by_rate"][init].values(), key=mean) for init in ("QLoRA", "16-bit LoRA")
    )

    def closed(loss: float, start: float, end: float) -> int:
        return round(100 * (start - loss) / (start - end))

    return f"{closed(*map(mean, (draws, worst, ideal)))}% ({', '.join(map(str, map(closed, draws, worst, ideal)))})"


@table
def finetune() -> Rows:
    results = _read("finetune-h200.json")
    labels = _INITS | {f"gsm8k-{bits}": f"loftshard at {bits} bits, calibrated" for bits in (3, 2)}
    yield [
        "Method",
        "Learning rate",
        "Loss on quantized weights",
        "Loss on original weights",
        "Gap closed, on original weights",
    ]
    for init, by_rate in results["loss_by_rate_on_original"].items():
        rate = _best_rate(by_rate)
        losses = (f"{mean(draws):.4f}" for draws in (results["loss_by_rate"][init][rate], by_rate[rate]))
        yield [labels[init], _short_rate(rate), *losses, _gap_closed(results, by_rate[rate])]


@table
def task() -> Rows:
    scores = _read("task-h200.json")["scores"]
    yield [
        "Method",
        "Loss, quantized weights",
        "Loss, original",
        "Exact match, quantized",
        "Exact match, original",
    ]
    for method in ("16-bit LoRA", "QLoRA", "4-bit", "3-bit", "2-bit"):
        (by_base,) = scores[method].values()
        runs = by_base["on_quantized"], by_base["on_original"]
        cells = *(f"{run['loss']:.4f}" for run in runs), *(f"{run['exact_match']:.1%}" for run in runs)
        yield [_INITS.get(method, f"loftshard, {method}"), *cells]


@table
def eight_bit_loss() -> Rows:
    losses = _read("real-model-h200.json")["whole_file"]
    yield ["Run", "bf16", "INT8, evaluated in bf16", "in INT8", "FP8, evaluated in bf16", "in FP8"]
    for run in (name.removeprefix("bf16, ") for name in losses if name.startswith("bf16")):
        base = losses[f"bf16, {run}"]["in bf16"]
        others = (loss for kind in ("int8", "fp8") for loss in losses[f"{kind}, {run}"].values())
        yield [run.capitalize(), f"{base:.4f}", *(f"{loss:.4f} ({loss / base - 1:+.2%})" for loss in others)]


@table
def expert_rank() -> Rows:
    yield ["Bits", "Experts' rank", "Trained values", "Loss before", "After", "Of the export", "Peak memory"]
    for run in _read("expert-rank-h200.json")["cases"]:
        losses = (f"{run[f'loss_{key}']:.4f}" for key in ("before", "after", "of_export"))
        sizes = run["bits"], run["expert_rank"], f"{run['trained_values'] / 1e6:.0f}M"
        yield [*sizes, *losses, _gib(run["peak_memory_bytes"])]


@table
def grpo_learning() -> Rows:
    yield ["Model", "Held-out score", "Steps", "Before GRPO", "After"]
    (_, before), *_, (steps, after) = _read("answer-format-h200.json")["held_out"].items()
    yield ["SmolLM2-135M-Instruct", "Ends with `Answer: NUMBER`", steps, f"{before:.1%}", f"{after:.1%}"]
    results = _read("task-grpo-h200.json")
    scores = (f"{results[stage]['exact_match']:.1%}" for stage in ("sft", "grpo"))
    yield ["SmolLM2-1.7B, after SFT", "Exact match on GSM8K", list(results["grpo"]["rewards"])[-1], *scores]
