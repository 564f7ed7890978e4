"""Line and scatter charts as SVG that any browser opens. The same data gives the same bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 690, 44, 350
_MOST_MARKED = 50  # A line with more points than this gets no dots.
_LEGEND_STEP = 80


@dataclass(frozen=True)
class Series:
    label: str  # about a dozen characters at most
    colour: str
    points: Sequence[tuple[float, float]]
    tooltips: Sequence[str] = ()  # One for each point makes it a scatter plot, with no line.


def svg_chart(
    series: Sequence[Series], x_label: str, y_label: str, x_max: float, y_min: float | None = None
) -> str:
    """The x axis counts whole numbers from 0. The y axis starts at `y_min`, or else near the lowest point."""
    values = [value for each in series for _, value in each.points] or [0.0]
    x_ticks = _ticks(0, max(x_max, 5))
    y_ticks = _ticks(min(values) if y_min is None else y_min, max(values))

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 24, y_label, "start"),
    ]
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"))
    parts += [_text(x(tick), _BOTTOM + 20, f"{tick:,.0f}") for tick in x_ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, x_label))
    for place, each in enumerate(series):
        dots = [f'<circle cx="{x(a)}" cy="{y(b)}" r="2.5" fill="{each.colour}"' for a, b in each.points]
        if each.tooltips:
            pairs = zip(dots, each.tooltips, strict=True)
            parts += [f"{dot}><title>{escape(tooltip)}</title></circle>" for dot, tooltip in pairs]
        else:
            line = " ".join(f"{x(a)},{y(b)}" for a, b in each.points)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{each.colour}" stroke-width="1.5"/>')
            if len(dots) <= _MOST_MARKED:
                parts += [f"{dot}/>" for dot in dots]
        parts.append(_text(_RIGHT - _LEGEND_STEP * place, 24, each.label, "end", each.colour))
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return (
        f'<text x="{x}" y="{y}" font-size="13" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round values from at most `low` to at least `high`."""
    rough = max(high - low, 1e-3) / 5
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [round(index * gap, 10) for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
