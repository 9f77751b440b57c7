"""Works out a chart of quality against cost, which `cost_chart.svg` draws."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from jinja2 import StrictUndefined, Template

from fvtrain_plugins.evaluation.score_rows import WITH_INTERVAL

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 340, 76, 70, 36, 48
PREFERRED = ("distance", "error", "kernel_distance")  # else a judge's first score
FULL_COLOUR, PREDICTOR_COLOUR = "#1d4ed8", "#c2410c"
TEMPLATE: Template = Template(
    Path(__file__).with_suffix(".svg").read_text("utf-8"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

Rows = Mapping[str, Mapping[str, float]]


class _Mark(NamedTuple):
    label: str
    colour: str | None
    tflop: float | None
    span: list[float]  # the score, and the bounds of its interval


def cost_chart(rows: Rows) -> str:
    """Return `eval`'s result as an SVG file. A row with no cost is drawn as the floor."""
    return chart_of_several(main_score(rows), [(None, rows)])


def main_score(rows: Rows) -> str:
    first = next(iter(rows.values()))
    return next(name for name in (*PREFERRED, *first) if name in first)


def chart_of_several(score: str, series: Iterable[tuple[str | None, Rows]]) -> str:
    """Chart each run's rows in its colour. None colours them by schedule."""
    marks = []
    for colour, rows in series:
        for label, row in rows.items():
            span = [row.get(score + suffix, row[score]) for suffix in WITH_INTERVAL]
            if all(map(math.isfinite, span)):
                marks.append(_Mark(label, colour, row.get("tflop"), span))
    values = [0.0, *(value for mark in marks for value in mark.span)]
    low, high = min(values), max(values)
    max_tflop = max((mark.tflop or 0 for mark in marks), default=0)

    def x(tflop: float) -> float:
        return round(LEFT + tflop / (max_tflop or 1) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        share = (value - low) / (high - low or 1)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP), 1)

    points, floors = [], []
    highest = {(m.label, m.tflop): m.span[0] for m in sorted(marks, key=lambda m: m.span[0])}
    for label, colour, tflop, span in marks:
        text = label if span[0] == highest[label, tflop] else ""  # runs share a schedule's label
        if tflop is None:
            floors.append((label, y(span[0])))
        else:
            fill = colour or (PREDICTOR_COLOUR if "P" in label else FULL_COLOUR)
            points.append((text, fill, x(tflop), *map(y, span)))
    return TEMPLATE.render(
        score=score,
        width=WIDTH,
        height=HEIGHT,
        left=LEFT,
        right=WIDTH - RIGHT,
        bottom=HEIGHT - BOTTOM,
        value_ticks=[(value, y(value)) for value in sorted({low, (low + high) / 2, high})],
        cost_ticks=[(tflop, x(tflop)) for tflop in sorted({0, max_tflop / 2, max_tflop})],
        points=points,
        floors=floors,
    )
