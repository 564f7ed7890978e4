"""A run's `loss.svg`."""

import math
from collections.abc import Mapping
from statistics import fmean

from prep.chart import Series, svg_chart

_MOST_POINTS = 600


def loss_chart(training: Mapping[int, float], held_out: Mapping[int, float]) -> str:
    """Both map a step to its loss. A long run's steps are averaged in groups."""
    series = [
        Series(label, colour, points)
        for label, colour, losses in (("training", "#1f6fb2", training), ("held out", "#d9730d", held_out))
        if (points := _thinned(losses))
    ]
    return svg_chart(series, "Step", "Loss", x_max=max([0, *training, *held_out]))


def _thinned(losses: Mapping[int, float]) -> list[tuple[float, float]]:
    points = sorted((step, loss) for step, loss in losses.items() if math.isfinite(loss))
    size = max(math.ceil(len(points) / _MOST_POINTS), 1)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(loss for _, loss in group)) for group in groups]
