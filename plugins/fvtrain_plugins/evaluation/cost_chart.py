"""Works out a chart of quality against cost, which `cost_chart.svg` draws."""

import math
from collections.abc import Mapping
from pathlib import Path

from jinja2 import StrictUndefined, Template

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 340, 76, 70, 36, 48
PREFERRED = ("error", "kernel_distance")  # else a judge's first score
SPAN = ("", "_low", "_high")
FULL_COLOUR, PREDICTOR_COLOUR = "#1d4ed8", "#c2410c"
TEMPLATE = Template(
    Path(__file__).with_suffix(".svg").read_text("utf-8"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

Rows = Mapping[str, Mapping[str, float]]


def cost_chart(rows: Rows) -> str:
    """An SVG file of `eval`'s result. A row with no cost is the floor."""
    return chart_of_several(main_score(rows), {None: rows})


def main_score(rows: Rows) -> str:
    first = next(iter(rows.values()))
    return next(name for name in (*PREFERRED, *first) if name in first)


def chart_of_several(score: str, series: Mapping[str | None, Rows]) -> str:
    """`series` holds each run's rows under its colour. With None, the Predictor's stand out."""
    marks = [
        (label, colour, row.get("tflop"), [row.get(score + end, row[score]) for end in SPAN])
        for colour, rows in series.items()
        for label, row in rows.items()
        if all(math.isfinite(row.get(score + end, row[score])) for end in SPAN)
    ]
    values = [0.0, *(value for *_, span in marks for value in span)]
    low, high, dearest = min(values), max(values), max((m[2] or 0 for m in marks), default=0)

    def x(tflop: float) -> float:
        return round(LEFT + tflop / (dearest or 1) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        share = (value - low) / (high - low or 1)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP), 1)

    points, floors = [], []
    for label, colour, tflop, span in marks:
        is_highest = all(span[0] >= m[3][0] for m in marks if (m[0], m[2]) == (label, tflop))
        text = label if is_highest else ""  # runs share a schedule's label
        if tflop is None:
            floors.append((label, y(span[0])))
        else:
            own = colour or (PREDICTOR_COLOUR if "P" in label else FULL_COLOUR)
            points.append((text, own, x(tflop), *map(y, span)))
    return TEMPLATE.render(
        score=score,
        width=WIDTH,
        height=HEIGHT,
        left=LEFT,
        right=WIDTH - RIGHT,
        bottom=HEIGHT - BOTTOM,
        value_ticks=[(value, y(value)) for value in sorted({low, (low + high) / 2, high})],
        cost_ticks=[(tflop, x(tflop)) for tflop in sorted({0, dearest / 2, dearest})],
        points=points,
        floors=floors,
    )
