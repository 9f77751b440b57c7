"""Lays runs out as HTML. Every string from a run goes through `escape`."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from fvtrain_plugins.report.chart import chart
from fvtrain_plugins.report.runs import RunRecord

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
MOST_STEPS, VIDEO_BYTES = 8, 100 * 2**20  # of videos shown side by side, and in the whole page
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
STYLE = """
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
body { max-width: 1150px; margin: 1em auto; padding: 0 1em }
section { overflow-x: auto } summary { cursor: pointer; margin: .5em 0 }
table { border-collapse: collapse } th, td { padding: 2px 10px; text-align: left }
td { overflow-wrap: anywhere } tr + tr { border-top: 1px solid #8884 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { font-size: 11px; fill: currentColor }
.grid { stroke: #8884 } .line { fill: none; stroke-width: 2; stroke-linecap: round }
video { max-width: 220px; display: block } img { max-width: 100% }
.caption { white-space: pre-wrap; display: block; min-width: 10em; max-width: 24em }
"""


def render(runs: list[RunRecord]) -> str:
    title = escape(", ".join(run.name for run in runs))
    legend = " ".join(
        f'<span style="color:{_colour(n)}">■</span> {escape(run.name)}'
        for n, run in enumerate(runs)
    )
    sections = {
        "Curves": (_curves(runs), "Nothing is logged yet."),
        "Videos": (_videos(runs), "None: select plugins.validation."),
        "Time per region": (_regions(runs), "None: select plugins.profiler."),
        "Recipe" if len(runs) == 1 else "Recipe differences": (_recipes(runs), "None."),
    }
    body = "".join(
        f"<section><h2>{heading}</h2>{''.join(parts) or f'<p>{otherwise}</p>'}</section>"
        for heading, (parts, otherwise) in sections.items()
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{STYLE}</style><h1>fvtrain report</h1><p>{legend}</p>{body}"
    )


def _colour(number: int) -> str:
    return COLOURS[number] if number < len(COLOURS) else f"hsl({number * 137} 60% 45%)"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The header is text, and the cells are HTML."""
    top = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{top}</tr>{body}</table>"


def _embedded(path: Path, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(path.read_bytes()).decode()}"


def _curves(runs: list[RunRecord]) -> Iterator[str]:
    groups: dict[str, list[str]] = {"training": []}
    for metric in dict.fromkeys(metric for run in runs for metric in run.curves):
        main = "loss" in metric or "norm" in metric
        group = metric.partition("/")[0] if "/" in metric else "training" if main else "other"
        lines = {_colour(n): r.curves[metric] for n, r in enumerate(runs) if metric in r.curves}
        groups.setdefault(group, []).append(chart(metric, lines))
    for group, charts in groups.items():
        if charts:
            yield f"<details{' open' * (group in ('training', 'watch'))}>"
            yield f'<summary>{escape(group)}</summary><div class="charts">{"".join(charts)}</div>'
            yield "</details>"


def _videos(runs: list[RunRecord]) -> Iterator[str]:
    for run in (run for run in runs if run.videos or run.sheet):
        yield f"<h3>{escape(run.name)}</h3>"
        if run.sheet:
            yield f'<img alt="contact sheet" src="{_embedded(run.sheet, "image/png")}">'
        steps = sorted({step for files in run.videos.values() for step in files})
        if len(steps) > MOST_STEPS:
            steps = [steps[n * (len(steps) - 1) // (MOST_STEPS - 1)] for n in range(MOST_STEPS)]
        rows: list[list[str]] = []
        room = VIDEO_BYTES / len(runs)
        for (name, caption), files in run.videos.items():
            if rows and room < 0:
                break
            room -= sum(files[step].stat().st_size for step in steps if step in files)
            label = f'<b>{escape(name)}</b><span class="caption">{escape(caption)}</span>'
            rows.append([label, *(_player(files.get(step)) for step in steps)])
        if rows:
            yield _table(["", *(f"step {step}" for step in steps)], rows)
        if left_out := len(run.videos) - len(rows):
            yield f"<p>{left_out} more are in the run's samples/ folder.</p>"


def _player(path: Path | None) -> str:
    if path is None:
        return ""
    return f'<video autoplay loop muted playsinline src="{_embedded(path, "video/mp4")}"></video>'


def _regions(runs: list[RunRecord]) -> Iterator[str]:
    for run in runs:
        for rank, rows in run.regions.items():
            total = sum(row["seconds"] for row in rows if not row["depth"]) or 1
            cells = (
                (
                    "&emsp;" * row["depth"] + escape(row["path"][-1]),
                    f"{row['calls']:d}",
                    f"{row['seconds'] * 1000:.1f}",
                    f'<meter value="{row["seconds"] / total:.4f}"></meter> '
                    f"{row['seconds'] / total:.1%}",
                )
                for row in rows
            )
            yield f"<h3>{escape(run.name)}, {escape(rank)}</h3>"
            yield _table(("region", "calls", "ms", "share"), cells)


def _recipes(runs: list[RunRecord]) -> Iterator[str]:
    rows = []
    for key in sorted({key for run in runs for key in run.recipe}):
        values = [
            json.dumps(run.recipe[key], ensure_ascii=False) if key in run.recipe else "absent"
            for run in runs
        ]
        if len(runs) == 1 or len(set(values)) > 1:
            rows.append(list(map(escape, [key, *values])))
    if rows:
        yield _table(["key", *(run.name for run in runs)], rows)
