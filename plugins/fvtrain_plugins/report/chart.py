"""Works out the coordinates of a line chart, which `templates/chart.html` draws."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from markupsafe import Markup

from fvtrain_plugins.report.templating import TEMPLATES

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 170, 62, 14, 8, 22
MAX_POINTS, MIN_POINTS = 400, 20  # in a curve
ALL_POINTS = 1_400_000  # in a page: about 20 MB
Points = Sequence[tuple[float, float]]


def chart(title: str, lines: Mapping[str, Points], max_points: int = MAX_POINTS) -> str:
    """Return an HTML figure. `lines` holds each curve under its colour."""
    drawn = {colour: thinned(points, max_points) for colour, points in lines.items()}
    steps = [step for points in drawn.values() for step, _ in points]
    values = [value for points in drawn.values() for _, value in points]
    first, last = min(steps), max(steps)
    low, high = min(values), max(values)

    def x(step: float) -> float:
        return round(LEFT + _share(step, first, last) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - _share(value, low, high) * (HEIGHT - BOTTOM - TOP), 1)

    figure = TEMPLATES.get_template("chart.html").render(
        title=title,
        width=WIDTH,
        height=HEIGHT,
        left=LEFT,
        right=WIDTH - RIGHT,
        value_ticks=[(value, y(value)) for value in sorted({low, (low + high) / 2, high})],
        step_ticks=[(step, x(step)) for step in sorted({first, round((first + last) / 2), last})],
        lines={
            colour: [(x(step), y(value)) for step, value in points]
            for colour, points in drawn.items()
        },
    )
    return Markup(figure)


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def points_per_curve(curves: int) -> int:
    return min(MAX_POINTS, max(MIN_POINTS, ALL_POINTS // max(1, curves)))


def thinned(points: Points, limit: int) -> Points:
    """Return at most `limit` points: means of neighbours, and then the last as it is."""
    if len(points) <= limit:
        return points
    *earlier, last = points
    size = math.ceil(len(earlier) / (limit - 1))
    groups = (earlier[start : start + size] for start in range(0, len(earlier), size))
    return [*((group[-1][0], fmean(value for _, value in group)) for group in groups), last]
