"""Works out a chart of quality against cost, which `templates/cost_chart.svg` draws."""

from collections.abc import Mapping

from fvtrain_plugins.report.templating import TEMPLATES

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 340, 76, 70, 36, 48
PREFERRED = ("error", "kernel_distance")  # else a judge's first score


def cost_chart(rows: Mapping[str, Mapping[str, float]]) -> str:
    """An SVG file of `eval`'s result. A row with no cost is the floor."""
    first = next(iter(rows.values()))
    score = next(name for name in (*PREFERRED, *first) if name in first)
    spans = {
        label: [row.get(score + ending, row[score]) for ending in ("", "_low", "_high")]
        for label, row in rows.items()
    }
    values = [0.0, *(value for span in spans.values() for value in span)]
    low, high, dearest = min(values), max(values), max(r.get("tflop", 0) for r in rows.values())

    def x(tflop: float) -> float:
        return round(LEFT + tflop / (dearest or 1) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        share = (value - low) / (high - low or 1)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP), 1)

    return TEMPLATES.get_template("cost_chart.svg").render(
        score=score,
        width=WIDTH,
        height=HEIGHT,
        left=LEFT,
        right=WIDTH - RIGHT,
        bottom=HEIGHT - BOTTOM,
        value_ticks=[(value, y(value)) for value in sorted({low, (low + high) / 2, high})],
        cost_ticks=[(tflop, x(tflop)) for tflop in sorted({0, dearest / 2, dearest})],
        points=[
            (label, x(row["tflop"]), *map(y, spans[label]))
            for label, row in rows.items()
            if "tflop" in row
        ],
        floors=[(label, y(row[score])) for label, row in rows.items() if "tflop" not in row],
    )
