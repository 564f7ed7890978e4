"""`report.html`: the verdict and the advice first, then every matrix. It is hashed, so it holds no date."""

import json
import re
from collections.abc import Iterator, Sequence
from html import escape

from loftshard.base.chart import Series, svg_chart
from loftshard.base.console import size_text
from loftshard.format.manifest import Manifest
from loftshard.quantize.report import Entry, Report, advice, lossy_matrices, summary

_WORST_SHOWN = 5
_MORE_BITS = {2: 4, 3: 4, 4: 8, 8: 16}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em; color: #222 }
h1 { font-size: 1.4em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 1.6em }
.verdict { font-size: 1.25em; font-weight: 600 }
code, pre { background: #f2f2f2; padding: 1px 4px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
"""
_MEANING = {
    "outputs": "Error is the relative error in a matrix's outputs, adapter included, on the calibration tokens "
    "(with the Hessian damped). Quantization was tuned on those tokens, so expect more on other text. "
    "With your own data or below 4 bits, the target also makes up for the error of earlier matrices.",
    "weights": "Error is the relative error in a matrix's weights, adapter included. Nothing was calibrated, so "
    "the effect on the outputs was not measured.",
}


def report_page(report: Report, manifest: Manifest) -> str:
    title, settings = escape(f"Quantization report: {report['model']}"), manifest.settings
    flags = f"--bits {settings['bits']:g} --rank {settings['rank']} --calibration {settings['calibration']}"
    headline, *evidence = summary(report)
    kept = [(t["name"], _shape(t["shape"]), size_text(t["bytes"])) for t in report["left_in_16_bits"]]
    return "\n".join(
        (
            f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>',
            f"<style>{_STYLE}</style><h1>{title}</h1>",
            f'<p class="verdict">{escape(headline)}</p>',
            *(f"<p>{escape(line)}</p>" for line in evidence),
            f"<p>Made with <code>{escape(flags)}</code>.</p>",
            *_error_sections(report, manifest),
            "<h2>Every matrix</h2>",
            _matrix_table(report["matrices"]),
            "<h2>Left in 16 bits</h2>",
            _table(("Tensor", "Shape", "Size"), kept),
            "</html>\n",
        )
    )


def _error_sections(report: Report, manifest: Manifest) -> Iterator[str]:
    worst = lossy_matrices(report)[:_WORST_SHOWN]
    if not worst:
        return
    yield "<h2>Is it good enough?</h2>"
    yield f"<p>{_MEANING[report['error_of']]} Round-to-nearest (RTN) has the same bits and no adapter.</p>"
    yield _prose(
        "p",
        "These figures are for one matrix at a time, and are not the model's accuracy. To measure that, run "
        "`prep pack`, then `train eval --data FILE` on held-out data. Compare the loss with that of the same "
        "model prepared with `--bits 16`.",
    )
    if tips := advice(report, manifest.settings):
        yield "<h2>What to change if it is not</h2><ul>"
        yield from (_prose("li", tip) for tip in tips)
        yield "</ul>"
    yield "<h2>The worst matrices</h2>"
    yield _matrix_table(worst)
    if worst[0]["sensitivity"] is not None:
        yield "<p>Bits were given out by measured sensitivity, so a large error may be one that matters little.</p>"
    else:
        name, bits = json.dumps(worst[0]["name"], ensure_ascii=False), _MORE_BITS[worst[0]["bits"]]
        yield _prose(
            "p",
            "To give one matrix more bits, put this in a file and use `prep run FILE.toml` with the same flags:",
        )
        yield f"<pre>[[rule]]\nmatch = {escape(name)}\nbits = {bits}</pre>"
    yield "<h2>Error by layer</h2><p>Each dot is a matrix; point at it for its name. Lower is better.</p>"
    yield _chart(report, manifest)


def _chart(report: Report, manifest: Manifest) -> str:
    places = [
        index + position / len(layer.matrices)
        for index, layer in enumerate(manifest.layers)
        for position in range(len(layer.matrices))
    ]
    series = [
        Series(
            label,
            colour,
            [(place, 100 * matrix[key]) for place, matrix in zip(places, report["matrices"], strict=True)],
            [f"{matrix['name']}: {matrix[key]:.2%}" for matrix in report["matrices"]],
        )
        for label, colour, key in (("RTN", "#8a8a8a", "plain_error"), ("this model", "#1f6fb2", "error"))
    ]
    y_label = f"Relative error in the {report['error_of']} (%)"
    return svg_chart(series, "Decoder layer", y_label, x_max=len(manifest.layers), y_min=0)


def _matrix_table(matrices: Sequence[Entry]) -> str:
    headings = ["Matrix", "Error", "RTN error", "Bits", "With scales", "LoRA rank", "Shape", "Not calibrated"]
    rows = [
        (
            matrix["name"],
            f"{matrix['error']:.2%}",
            f"{matrix['plain_error']:.2%}",
            matrix["bits"],
            f"{matrix['bits_per_weight']:.3f}",
            matrix["lora_rank"],
            _shape(matrix["shape"]),
            matrix["unreached"] or "",
        )
        for matrix in matrices
    ]
    shown = None if any(matrix["unreached"] for matrix in matrices) else -1
    return _table(headings[:shown], [row[:shown] for row in rows])


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(("<table>", line("th", headings), *(line("td", row) for row in rows), "</table>"))


def _prose(tag: str, text: str) -> str:
    """An element of our own text, never a user's, with `backticks` set as code."""
    marked = re.sub("`(.*?)`", r"<code>\1</code>", escape(text))
    return f"<{tag}>{marked}</{tag}>"


def _shape(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))
