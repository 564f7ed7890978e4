"""A run's losses as an SVG that any browser opens."""

import math
from collections.abc import Mapping
from statistics import fmean

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 690, 44, 350
_MOST_POINTS = 600


def loss_chart(training: Mapping[int, float], held_out: Mapping[int, float]) -> str:
    """Both map a step to its loss. A long run's steps are averaged in groups."""
    series = [
        (label, colour, points)
        for label, colour, losses in (("training", "#1f6fb2", training), ("held out", "#d9730d", held_out))
        if (points := _thinned(losses))
    ]
    losses = [loss for _, _, points in series for _, loss in points] or [0.0]
    steps = _ticks(0, max([5, *training, *held_out]))
    levels = _ticks(min(losses), max(losses))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_LEFT, 24, "Loss", "start")]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(level) + 4, f"{level:g}", "end"))
    parts += [_text(x(step), _BOTTOM + 20, f"{step:,.0f}") for step in steps]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, "Step"))
    for place, (label, colour, points) in enumerate(series):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(points) <= 50:
            parts += [f'<circle cx="{x(s)}" cy="{y(loss)}" r="2.5" fill="{colour}"/>' for s, loss in points]
        parts.append(_text(_RIGHT - 80 * place, 24, label, "end", colour))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" font-size="13" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _thinned(losses: Mapping[int, float]) -> list[tuple[float, float]]:
    points = sorted((step, loss) for step, loss in losses.items() if math.isfinite(loss))
    size = max(math.ceil(len(points) / _MOST_POINTS), 1)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(loss for _, loss in group)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """Round values from at most `low` to at least `high`."""
    rough = max(high - low, 1e-3) / 5
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [round(index * gap, 10) for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
