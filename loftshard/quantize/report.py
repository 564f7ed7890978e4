"""What stage one measured (`report.json`), and what that means for the user: a verdict, and what to change.

Every figure compares a matrix's Q + BA with round-to-nearest (RTN) at the same bits. None is an end-to-end score.
"""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from loftshard.base.console import size_text
from loftshard.format.layout import MatrixSpec
from loftshard.format.manifest import Manifest
from loftshard.quantize.settings import NO_CALIBRATION, SYNTHETIC
from loftshard.quantize.solver.matrix import Errors

Report = dict[str, Any]  # the content of report.json, whose keys are public
Entry = dict[str, Any]  # one of its "matrices"

JSON_NAME, HTML_NAME = "report.json", "report.html"
_CLEARLY_BETTER = 0.75  # The verdict's wording changes at this share of RTN's median error.


def build_report(manifest: Manifest, errors: Sequence[Errors], sensitivities: Mapping[str, float]) -> Report:
    """`errors` follow `manifest.matrices`. `sensitivities` are by name, where they were measured."""
    matrices = manifest.matrices
    weights = sum(spec.weight_count for spec in matrices)
    kept = [(p.name, p.shape, p.elements) for p in manifest.ordinary_parameters]
    kept += [(spec.name, spec.shape, spec.weight_count) for spec in matrices if not spec.quantized]
    ordinary = sum(parameter.elements for parameter in manifest.ordinary_parameters)
    adapters = sum(spec.lora_a_elements + spec.lora_b_elements for spec in matrices)
    packed_bits = 8 * sum(layer.packed_bytes for layer in manifest.layers)
    return {
        "model": manifest.source.name,
        "error_of": "weights" if manifest.settings["calibration"] == NO_CALIBRATION else "outputs",
        "bits_per_weight": {
            "codes": sum(spec.bits * spec.weight_count for spec in matrices) / weights,
            "stored": packed_bits / weights,
            "with_adapters": (packed_bits + 16 * adapters) / weights,
            "whole_model": (packed_bits + 16 * (adapters + ordinary)) / (weights + ordinary),
        },
        "matrices": [
            _entry(spec, e, sensitivities.get(spec.name)) for spec, e in zip(matrices, errors, strict=True)
        ],
        "left_in_16_bits": [{"name": n, "shape": list(shape), "bytes": 2 * size} for n, shape, size in kept],
    }


def _entry(spec: MatrixSpec, errors: Errors, sensitivity: float | None) -> dict[str, Any]:
    return {
        "name": spec.label,
        "shape": list(spec.shape),
        "bits": spec.bits,
        "bits_per_weight": 8 * spec.stored_bytes / spec.weight_count,
        "lora_rank": spec.lora_rank,
        "error": errors.loftq,
        "plain_error": errors.rtn,
        "unreached": errors.unreached,
        "sensitivity": sensitivity,
    }


def lossy_matrices(report: Report) -> list[Entry]:
    """The matrices that quantization changed, the largest error first."""
    lossy = [matrix for matrix in report["matrices"] if matrix["plain_error"]]
    return sorted(lossy, key=lambda matrix: -matrix["error"])


def summary(report: Report) -> list[str]:
    """The verdict, its evidence and the size, for the terminal and the top of the page."""
    bits, kept = report["bits_per_weight"], report["left_in_16_bits"]
    lines = [
        *_verdict(report),
        f"The decoder layers' {len(report['matrices'])} matrices take {bits['stored']:.2f} bits per weight with "
        f"their scales, and {bits['with_adapters']:.2f} with the adapters. {len(kept)} tensors "
        f"({size_text(sum(tensor['bytes'] for tensor in kept))}), such as the embeddings, stay in 16 bits.",
    ]
    if unreached := sum(matrix["unreached"] for matrix in report["matrices"]):
        lines.append(
            f"No calibration token reached {unreached} matrices (counting each MoE expert's), so they were "
            "quantized without data."
        )
    return lines


def _verdict(report: Report) -> list[str]:
    lossy = lossy_matrices(report)
    if not lossy:
        return ["There is no quantization error: every matrix keeps its bf16 values."]
    ours, rtn = (median(matrix[key] for matrix in lossy) for key in ("error", "plain_error"))
    widths = {matrix["bits"] for matrix in lossy}
    baseline = "QLoRA's round-to-nearest NF4" if widths == {4} else "round-to-nearest at the same bits"
    if ours < rtn:
        grade = "Clearly" if ours <= _CLEARLY_BETTER * rtn else "Slightly"
        headline = f"{grade} better than {baseline}: {1 - ours / rtn:.0%} less error."
    else:
        headline = f"No better than {baseline}."
    wins = sum(matrix["error"] < matrix["plain_error"] for matrix in lossy)
    what = "weights" if report["error_of"] == "weights" else "outputs on the calibration tokens"
    lines = [
        headline,
        f"The median matrix's {what} are off by {ours:.2%}, against {rtn:.2%} with "
        f"round-to-nearest. The error is lower in {wins} of {len(lossy)} matrices. The largest is "
        f"{lossy[0]['error']:.2%}, in {lossy[0]['name']}.",
    ]
    if narrow := sum(matrix["bits"] < 4 for matrix in lossy):
        lines.append(
            f"{narrow} matrices have fewer than 4 bits, so this does not show that the model is as good as "
            "4-bit QLoRA. Each bit less roughly doubles the error."
        )
    return lines


def advice(report: Report, settings: Mapping[str, Any]) -> list[str]:
    """What would lower the error, given the manifest's `settings`. Flags stand between backticks."""
    lossy = lossy_matrices(report)
    tips: list[str] = []
    if not lossy:
        return tips
    if settings["calibration"] == NO_CALIBRATION:
        tips.append(
            "Calibrate: `--calibration FILE` with your training data, or `--calibration synthetic` if you have "
            "none. That lowers the error in the outputs, and adds nothing to the model's size."
        )
    elif settings["calibration"] == SYNTHETIC:
        tips.append(
            "Calibrate on your training data instead of the built-in text: `--calibration FILE`. That adds "
            "nothing to the model's size, and matters most below 4 bits."
        )
    if any(matrix["unreached"] for matrix in lossy):
        tips.append("Raise `--calibration-tokens`, or calibrate on more varied data, to reach every expert.")
    if settings["bits"] < 4:
        tips.append(
            "Use more bits, if memory allows (`prep plan` predicts that): `--bits 4`, or any average between."
        )
    elif settings["bits"] < 8:
        tips.append(
            f"Use more bits, if memory allows (`prep plan` predicts that): `--bits {min(settings['bits'] + 1, 8):g}`. "
            "An average between 4 and 8 gives the extra bits to the most sensitive matrices."
        )
    if bare := sum(not matrix["lora_rank"] for matrix in lossy):
        tips.append(
            f"{bare} matrices have no adapter to correct their error. Give them one: see `--rank`, "
            "`--target-modules` and your recipe's rules."
        )
    elif 0 < 2 * settings["rank"] <= min(min(matrix["shape"][-2:]) for matrix in lossy):
        tips.append(
            f"Let the adapters correct more of the error: `--rank {2 * settings['rank']}`. "
            "It doubles the trained parameters and their optimizer state."
        )
    return tips
