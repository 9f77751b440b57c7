"""Line charts as SVG."""

from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 170, 62, 14, 8, 22
MOST_POINTS = 400
Points = Sequence[tuple[float, float]]


def chart(title: str, lines: Mapping[str, Points]) -> str:
    """`lines` holds each curve under its colour."""
    thinned = {colour: _thinned(points) for colour, points in lines.items()}
    steps, values = zip(*(point for points in thinned.values() for point in points), strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)

    def x(step: float) -> float:
        return round(LEFT + _share(step, first, last) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - _share(value, low, high) * (HEIGHT - BOTTOM - TOP), 1)

    parts = []
    for value in {low, (low + high) / 2, high}:
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{WIDTH - RIGHT}"/>')
        parts.append(
            f'<text x="{LEFT - 5}" y="{y(value) + 4}" text-anchor="end">{value:.4g}</text>'
        )
    for step in {first, round((first + last) / 2), last}:
        parts.append(f'<text x="{x(step)}" y="{HEIGHT - 5}" text-anchor="middle">{step:.0f}</text>')
    for colour, points in thinned.items():
        # The closing h0 makes a lone point show as a dot.
        path = "L".join(f"{x(step)} {y(value)}" for step, value in points)
        parts.append(f'<path class="line" stroke="{colour}" d="M{path}h0"/>')
    drawing = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}</figure>"


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _thinned(points: Points) -> Points:
    size = -(-len(points) // MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]
