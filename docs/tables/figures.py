"""Tables of figures, from benchmarks/results/.

To add one, write a function under `@table` that yields the header and then each row, and name it in a page.
A results file that already has `columns` and `rows` needs no function.
"""

import json
from collections.abc import Callable, Iterator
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

_CHECKPOINTING = {"all": "on", "none": "off"}
_SHAPES = {
    "llama-8b": "Llama-3-8B",
    "gemma3-4b": "Gemma-3-4B",
    "phi4-14b": "Phi-4",
    "gemma4-12b": "Gemma-4-12B",
    "qwen3.5-9b": "Qwen3.5-9B",
    "gpt-oss-20b": "gpt-oss-20b",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
}
_SPEED = "{tokens_per_second:,}, {peak}"
_SPEED_AND_RANGE = "{tokens_per_second:,} ({slowest:,}–{fastest:,}), {peak}"


def _speed(run: Any, form: str = _SPEED_AND_RANGE) -> str:
    return form.format(**run, peak=_gib(run["peak_memory_bytes"])) if run else ""


def _families() -> list[tuple[Any, Any]]:
    """Each of our runs, with the peer's run of the same shape and case on the same machine, if there is one."""
    runs = [run for run in _read("step-families-h100.json")["steps"] if run["case"].endswith(("all", "none"))]
    peers = {(r["shape"].removesuffix("-as-llama"), r["case"]): r for r in runs if r["stack"] != "ours"}
    pairs = [(run, peers.get((run["shape"], run["case"]))) for run in runs if run["stack"] == "ours"]
    return sorted(pairs, key=lambda pair: (list(_SHAPES).index(pair[0]["shape"]), _variant(pair[0])[0]))


def _variant(run: Any) -> tuple[str, str]:
    """What differs from 2×2048 tokens with the default options, and whether layers are recomputed."""
    size, recompute = run["case"].split(", recompute ")
    flags = [f"`--{k.replace('_', '-')} {v}`" for k, v in run["options"].items() if k != "timed_steps"]
    sizes = [] if size == "2x2048" else [f"{size.replace('x', '×')} tokens"]
    return "".join(f", {each}" for each in (*flags, *sizes)), _CHECKPOINTING[recompute]


def _ratio(ours: Any, peer: Any) -> str:
    if peer is None or "lora_dropout" in ours["options"]:  # The peer ran without dropout.
        return ""
    mark = " \\*" if "UNSLOTH_BLOCK_COMPILE" in peer["options"] else ""
    return f"{ours['tokens_per_second'] / peer['tokens_per_second']:.2f}×{mark}"


@table
def step_families() -> Rows:
    yield ["Shape", "Checkpointing", "loftshard", "Unsloth", "Ratio"]
    for ours, peer in _families():
        (variant, checkpointing), ratio = _variant(ours), _ratio(ours, peer)
        speeds = _speed(ours), _speed(peer) if ratio else ""
        yield [_SHAPES[ours["shape"]] + variant, checkpointing, *speeds, ratio]


@table
def step_dpo() -> Rows:
    plain = "llama-8b", "ours", {}
    steps = _read("step-families-h100.json")["steps"]
    runs = {run["case"]: run for run in steps if (run["shape"], run["stack"], run["options"]) == plain}
    yield ["Activation checkpointing", "SFT", "DPO", "Ratio"]
    for recompute in ("all", "none"):
        sft, dpo = (runs[f"2x2048, recompute {recompute}{objective}"] for objective in ("", ", DPO"))
        ratio = dpo["tokens_per_second"] / sft["tokens_per_second"]
        yield [_CHECKPOINTING[recompute], _speed(sft), _speed(dpo), f"{ratio:.2f}×"]


@table
def step_headline() -> Rows:
    cells = {
        (ours["shape"], _variant(ours)): ", ".join(filter(None, (_speed(ours, _SPEED), _ratio(ours, peer))))
        for ours, peer in _families()
    }
    yield ["Shape", "Activation checkpointing on", "Activation checkpointing off"]
    for shape, label in _SHAPES.items():
        yield [label, *(cells.get((shape, ("", checkpointing)), "") for checkpointing in ("on", "off"))]


@table
def step_profile() -> Rows:
    labels = {
        "products": "GEMMs of the layers and the head",
        "attention": "Attention",
        "linear attention": "Linear attention",
        "MoE routing and gates": "MoE routing and gates",
        "LoRA's small products": "LoRA's GEMMs",
        "dequantization": "Dequantization",
        "8-bit casts": "Rounding activations to 8 bits",
        "norm, rotary, SwiGLU, loss": "RMSNorm, RoPE, SwiGLU, cross entropy",
        "Adam": "Adam",
        "copies, sums and the rest": "Gradient reduction, copies and other kernels",
    }
    runs = [ours for ours, _ in _families() if "busy_ms" in ours]
    totals = [1000 * 2 * 2048 / run["tokens_per_second"] for run in runs]
    yield [
        "Milliseconds",
        *(run["options"].get("compute", "").upper() or _SHAPES[run["shape"]] for run in runs),
    ]
    for kind, label in labels.items():
        yield [label, *(f"{ms:.0f}" if (ms := run["busy_ms"].get(kind)) else "" for run in runs)]
    rest = (total - sum(run["busy_ms"].values()) for total, run in zip(totals, runs, strict=True))
    yield [
        "Remainder: waiting for the host, and the lower clock of a long run",
        *(f"{ms:.0f}" for ms in rest),
    ]
    yield ["**The whole step**", *(f"**{total:.0f}**" for total in totals)]
    yield ["Kernel launches", *(f"{run['launches']:,}" for run in runs)]


_FASTER_HOST = "the same, on a host with a faster CPU"
_STACKS = {
    "ours": "**loftshard**, ZeRO-3",
    "ours, 3 bits": "at 3 bits",
    "ours, 2 bits": "at 2 bits",
    "ours, offload": "with `--offload`",
    "ours, examples of about 400": "with sequence packing, examples of about 400 tokens",
    "PEFT + bitsandbytes": "PEFT + bitsandbytes + Liger, no ZeRO",
    "PEFT + bitsandbytes + ZeRO-3, as usual": "PEFT + bitsandbytes, ZeRO-3, usual set-up",
    "PEFT + bitsandbytes + ZeRO-3, tuned": "PEFT + bitsandbytes + Liger, ZeRO-3, tuned",
    _FASTER_HOST: _FASTER_HOST,
}


def _steps() -> dict[tuple[str, str, str], Any]:
    """Llama's runs by stack, batch shape, and the layers recomputed."""
    faster = [{**run, "stack": _FASTER_HOST} for run in _read("step-h100-faster-host.json")["steps"]]
    found = {}
    for run in _read("step-h100.json")["steps"] + faster:
        size, recompute, *variant = run["case"].split(", ")
        found[", ".join([run["stack"], *variant]), size, recompute.split()[1]] = run
    return found


@table
def step_stacks() -> Rows:
    steps = _steps()
    yield ["Llama-3-8B", "Activation checkpointing on", "Activation checkpointing off"]
    for stack, label in _STACKS.items():
        yield [label, *(_speed(steps.get((stack, "2x2048", recompute))) for recompute in ("all", "none"))]


@table
def start_up() -> Rows:
    yield ["Shape", "GPU", "Triton's cache", "Data read", "Shard loaded", "First step done"]
    for run in _read("first-step.json")["runs"]:
        where = run["shape"].removeprefix("llama-").upper(), run["environment"]["card"].split()[1]
        for launch in run["launch_seconds"]:
            yield [*where, *(launch[key] for key in ("caches", "data_read", "loaded", "first_step"))]


@table
def short_steps() -> Rows:
    cases: dict[tuple[str, str], list[str]] = {}
    for run in _read("short-steps-h200.json")["steps"]:
        size, recompute = run["case"].split(", recompute ")
        cases.setdefault((size.replace("x", "×"), _CHECKPOINTING[recompute]), []).append(_speed(run))
    yield ["Tokens", "Checkpointing", "Built without tiling and offloading", "With them, unused"]
    for case, speeds in cases.items():
        yield [*case, *speeds]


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


@table
def long_context_extrapolated() -> Rows:
    yield ["Tokens", "GPU", "From", "Offloaded", "Peak allocated", "RAM", "Step"]
    for run in _read("long-context-h200.json")["cases"]:
        if whole := run.get("whole_model"):
            sizes = _gib(whole["peak_memory_bytes"]), _gib(whole["ram_bytes"])
            origin = f"{run['layers']} of 32 layers"
            yield [
                f"{run['tokens']:,}",
                _gpu_limit(run),
                origin,
                whole["offloaded"],
                *sizes,
                f"{whole['seconds']} s",
            ]


def _gpu_limit(run: Any) -> str:
    return f"{run['case'].split('gpu_gib=')[1].split(',')[0]} GiB"


@table
def all_gather() -> Rows:
    yield ["Bits", "All-gathered per micro-batch, adapters included", "Relative to 16-bit ZeRO-3"]
    for bits, stack in ((4, "ours"), (3, "ours, 3 bits"), (2, "ours, 2 bits")):
        run = _steps()[stack, "2x2048", "all"]
        size = run["gathered_bytes"]
        yield [bits, _gib(size), f"{size / run['gathered_bytes_at_16_bits']:.2f}×"]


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


@table
def moe() -> Rows:
    results = _read("experts-h100.json")["results"]
    sizes = list(results["ours"])
    yield ["Stack", "Weights and adapters", *(f"{size.replace('x', '×')} tokens" for size in sizes)]
    for name, label in (
        ("ours", "**loftshard**, 4 bits, ZeRO-3"),
        ("peft", "PEFT, 16 bits"),
        ("peft, experts frozen", "PEFT, 16 bits, no adapters on the experts"),
    ):
        runs = [results[name][size] for size in sizes]
        cells = (f"{run['tokens_per_second']:,}, {_gib(run['peak_memory_bytes'])}" for run in runs)
        yield [label, _gib(runs[0]["weight_bytes"]), *cells]


# Kernels


@table
def linear_layer() -> Rows:
    cases: dict[tuple[int, int], list[Any]] = {}
    for run in _read("kernels-h100.json")["layers"]:
        cases.setdefault((run["lora_rank"], run["tokens"]), []).append(run)
    peers = {"bitsandbytes": "bitsandbytes", "bf16": "bf16 cuBLAS"}
    clocks = {"wall_us": "wall", "card_us": "GPU"}
    yield [
        "LoRA rank",
        "Tokens",
        *(f"{peer}, {clock}" for peer in peers.values() for clock in clocks.values()),
    ]
    for (lora_rank, tokens), runs in sorted(cases.items()):
        ratios = (
            [run[clock][peer] / run[clock]["ours"] for run in runs] for peer in peers for clock in clocks
        )
        yield [lora_rank, f"{tokens:,}", *(f"{min(each):.2f}–{max(each):.2f}" for each in ratios)]


@table
def crossover() -> Rows:
    runs = _read("kernels-h100.json")["crossover"]
    times = {(run["tokens"], run["backward"]): run["card_us"] for run in runs}
    paths = ("fused", "dequantize + cuBLAS", "bf16")
    yield ["Tokens", *(f"{direction}: {path}" for direction in ("Forward", "Backward") for path in paths)]
    for tokens in sorted({run["tokens"] for run in runs}):
        cells = []
        for each in (times[tokens, False], times[tokens, True]):
            best = min(paths[:2], key=each.get)
            cells += [f"**{each[path]:.0f}**" if path == best else f"{each[path]:.0f}" for path in paths]
        yield [f"{tokens:,}", *cells]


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
