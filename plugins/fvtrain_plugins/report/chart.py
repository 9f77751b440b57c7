"""Works out the coordinates of a line chart, which `templates/chart.html` draws."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

from fvtrain_plugins.report.templating import TEMPLATES

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 170, 62, 14, 8, 22
MAX_POINTS, MIN_POINTS = 400, 20  # in a curve
ALL_POINTS = 1_400_000  # in a page: about 20 MB
Points = Sequence[tuple[float, float]]


class Band(NamedTuple):
    """The range of the curves whose mean is a line, and their parts beyond that line's ends."""

    low: Points
    high: Points
    alone: list[Points]


def chart(title: str, lines: Mapping[str, Points], bands: Mapping[str, Band] | None = None) -> str:
    """Return an HTML figure. `lines` and `bands` hold each under its colour."""
    bands = bands or {}
    shapes = [("band", colour, [*b.low, *reversed(b.high)]) for colour, b in bands.items()]
    shapes += [("alone", colour, [*part]) for colour, b in bands.items() for part in b.alone]
    shapes += [("line", colour, [*points]) for colour, points in lines.items()]
    drawn = [shape for shape in shapes if shape[2]]
    steps = [step for _, _, points in drawn for step, _ in points]
    values = [value for _, _, points in drawn for _, value in points]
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
        shapes=[
            (kind, colour, "L".join(f"{x(step)} {y(value)}" for step, value in points))
            for kind, colour, points in drawn
        ],
    )
    return Markup(figure)


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def points_per_curve(curves: int) -> int:
    return min(MAX_POINTS, max(MIN_POINTS, ALL_POINTS // max(1, curves)))


def thinned(points: Points, limit: int) -> Points:
    """Return at most `limit` points: the first, means of neighbours, and the last."""
    if len(points) <= limit:
        return points
    first, *inner, last = points
    size = math.ceil(len(inner) / (limit - 2))
    groups = (inner[start : start + size] for start in range(0, len(inner), size))
    return [first, *map(_centre, groups), last]


def _centre(points: Points) -> tuple[float, float]:
    """The step is a mean too, or a curve would lag by more the more it is thinned."""
    steps, values = zip(*points, strict=True)
    return sum(steps) / len(points), sum(values) / len(points)
