"""Stage one's report: `report.json` for programs, and `report.html`, with a chart, for people."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from prep.console import size_text
from prep.format.layout import MatrixSpec
from prep.format.manifest import REPORT, FileSpec, Manifest
from prep.format.writer import describe_file
from prep.quantize.solver.matrix import Errors
from prep.settings import NO_CALIBRATION

JSON_NAME, HTML_NAME = "report.json", "report.html"

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
svg { width: 100%; font-size: 12px }
"""
_PLAIN_COLOUR, _FITTED_COLOUR = "#c4c4c4", "#1f63b5"


def build_report(manifest: Manifest, errors: Sequence[Errors], costs: Mapping[str, float]) -> dict[str, Any]:
    """`errors` follow `manifest.matrices`. `costs` are the sensitivities, where they were measured."""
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
        "matrices": [_entry(spec, e, costs.get(spec.name)) for spec, e in zip(matrices, errors, strict=True)],
        "left_in_16_bits": [{"name": n, "shape": list(shape), "bytes": 2 * size} for n, shape, size in kept],
    }


def _entry(spec: MatrixSpec, errors: Errors, cost: float | None) -> dict[str, Any]:
    return {
        "name": spec.label,
        "shape": list(spec.shape),
        "bits": spec.bits,
        "bits_per_weight": 8 * spec.stored_bytes / spec.weight_count,
        "lora_rank": spec.lora_rank,
        "error": errors.fitted,
        "plain_error": errors.plain,
        "unreached": errors.unreached,
        "sensitivity": cost,
    }


def write_report(folder: Path, report: dict[str, Any]) -> list[FileSpec]:
    (folder / JSON_NAME).write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    (folder / HTML_NAME).write_text(_page(report), encoding="utf-8")
    return [describe_file(folder, name, REPORT) for name in (JSON_NAME, HTML_NAME)]


def summary(report: dict[str, Any]) -> list[str]:
    bits, kept = report["bits_per_weight"], report["left_in_16_bits"]
    lines = [
        f"{len(report['matrices'])} matrices take {bits['stored']:.2f} bits per weight with their scales, and "
        f"{bits['with_adapters']:.2f} with A and B. {len(kept)} tensors "
        f"({size_text(sum(tensor['bytes'] for tensor in kept))}) stay in 16 bits."
    ]
    if lossy := [matrix for matrix in report["matrices"] if matrix["plain_error"]]:
        fitted, plain = (median(matrix[key] for matrix in lossy) for key in ("error", "plain_error"))
        lines.append(
            f"Median error in their {report['error_of']}: {fitted:.2%}, against {plain:.2%} for plain rounding."
        )
    if unreached := sum(matrix["unreached"] for matrix in report["matrices"]):
        lines.append(
            f"Calibration never reached {unreached} matrices or experts' matrices: they have the data-free fit."
        )
    return lines


def _page(report: dict[str, Any]) -> str:
    matrices = [
        (
            matrix["name"],
            _shape(matrix["shape"]),
            matrix["bits"],
            f"{matrix['bits_per_weight']:.3f}",
            matrix["lora_rank"],
            f"{matrix['error']:.2%}",
            f"{matrix['plain_error']:.2%}",
            matrix["unreached"] or "",
        )
        for matrix in report["matrices"]
    ]
    headings = ("Matrix", "Shape", "Bits", "With scales", "Rank", "Error", "Plain rounding", "Unreached")
    kept = [(t["name"], _shape(t["shape"]), size_text(t["bytes"])) for t in report["left_in_16_bits"]]
    title = escape(f"Stage one: {report['model']}")
    return "\n".join(
        (
            f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>',
            f"<style>{_STYLE}</style><h1>{title}</h1>",
            *(f"<p>{escape(line)}</p>" for line in summary(report)),
            f"<h2>Relative error in each matrix's {report['error_of']}</h2>",
            _chart(report["matrices"]),
            _table(headings, matrices),
            "<h2>Left in 16 bits</h2>",
            _table(("Tensor", "Shape", "Size"), kept),
            "</html>\n",
        )
    )


def _chart(matrices: Sequence[dict[str, Any]]) -> str:
    """A pair of bars for each matrix, from the first layer to the last."""
    left, top, width, height = 50, 30, 900, 260
    largest = max(max(matrix["error"], matrix["plain_error"]) for matrix in matrices) or 0.01
    step = width / len(matrices)
    parts = [
        f'<svg viewBox="0 0 {left + width} {top + height + 25}" role="img" aria-label="Error by matrix">'
    ]
    for tick in range(5):
        y = top + height * (1 - tick / 4)
        parts.append(f'<line x1="{left}" x2="{left + width}" y1="{y}" y2="{y}" stroke="#e5e5e5"/>')
        parts.append(f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{largest * tick / 4:.1%}</text>')
    for place, matrix in enumerate(matrices):
        tip = f"{matrix['name']}: {matrix['error']:.2%}, plain rounding {matrix['plain_error']:.2%}"
        parts.append(f"<g><title>{escape(tip)}</title>")
        for key, colour, share in (("plain_error", _PLAIN_COLOUR, 0.9), ("error", _FITTED_COLOUR, 0.6)):
            tall, x = height * matrix[key] / largest, left + step * (place + 0.5 - share / 2)
            parts.append(
                f'<rect x="{x:.2f}" y="{top + height - tall:.1f}" width="{step * share:.2f}" '
                f'height="{tall:.1f}" fill="{colour}"/>'
            )
        parts.append("</g>")
    for x, colour, label in ((left, _PLAIN_COLOUR, "plain rounding"), (left + 130, _FITTED_COLOUR, "Q + BA")):
        parts.append(f'<rect x="{x}" y="4" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="14">{label}</text>')
    parts.append(f'<text x="{left}" y="{top + height + 18}">first layer</text>')
    parts.append(
        f'<text x="{left + width}" y="{top + height + 18}" text-anchor="end">last layer</text></svg>'
    )
    return "".join(parts)


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(("<table>", line("th", headings), *(line("td", row) for row in rows), "</table>"))


def _shape(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))
