"""Prepares what `templates/page.html` shows of some runs."""

import json
import math
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from markupsafe import Markup

from fvtrain import UsageError
from fvtrain_plugins.evaluation.cost_chart import Rows, chart_of_several, main_score
from fvtrain_plugins.evaluation.score_rows import at_the_end
from fvtrain_plugins.report import summary
from fvtrain_plugins.report.bands import joined
from fvtrain_plugins.report.chart import Points, chart, points_per_curve, thinned
from fvtrain_plugins.report.galleries import encoded, galleries, sheets
from fvtrain_plugins.report.recipes import SEED
from fvtrain_plugins.report.results import Results
from fvtrain_plugins.report.runs import RunRecord
from fvtrain_plugins.report.settings import Setting
from fvtrain_plugins.report.templating import FOLDER, TEMPLATES

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
HEADING = b"<h1>fvtrain report</h1>"  # in the report of every release
PAGE_BYTES = 100 * 10**6
CURVES_SHARE, SHEETS_SHARE = 0.2, 0.2  # of the page, at most; videos get what is left
STYLE, SCRIPT = ((FOLDER / name).read_text("utf-8") for name in ("style.css", "page.js"))
# Nothing may be fetched, and no script may run but the page's own.
POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:; "
    f"script-src 'sha256-{b64encode(sha256(SCRIPT.encode()).digest()).decode()}'"
)


class _Profile(NamedTuple):
    run: str
    rank: str
    regions: list[dict[str, Any]]
    seconds: float  # of the outermost regions together


def is_ours(start: bytes) -> bool:
    return start.startswith(b"<!doctype html>") and HEADING in start


def render(settings: list[Setting], results: Results) -> Iterator[str]:
    """Return the page in pieces, with one video at a time in memory. `PAGE_BYTES` at most."""
    template = TEMPLATES.get_template("page.html")
    runs = [run for setting in settings for run in setting.runs]
    colours = [_colour(number) for number, setting in enumerate(settings) for _ in setting.runs]
    keys = _recipe_keys(runs, first=list(settings[0].values))
    is_grouped = len(settings) < len(runs) or any(run.sweep for run in runs)
    shown_keys = [*settings[0].values, SEED] if is_grouped else list(keys)
    curves, charts_left_out = _curves(settings, PAGE_BYTES * CURVES_SHARE)
    videos = sum(len(files) for run in runs for files in run.videos.values())
    all_sheets = sum(run.sheet is not None for run in runs)
    values = {
        "policy": POLICY,
        "style": STYLE,
        "script": SCRIPT,
        "encoded": encoded,
        "warnings": [warning for run in runs for warning in run.warnings],
        "results": summary.by_setting(results) if is_grouped else None,
        "legend": [(_colour(number), setting.label) for number, setting in enumerate(settings)],
        "summary": summary.by_run(runs, keys if len(runs) > 1 else {}, shown_keys),
        "cost_charts": _cost_charts(runs, colours),
        "names": [run.name for run in runs],
        "colours": colours,
        "curves": curves,
        "charts_left_out": charts_left_out,
        "profiles": _profiles(runs),
        "settings": keys,
    }
    bare = template.generate(values, galleries=[], sheets=[], left_out=videos + all_sheets)
    budget = PAGE_BYTES - sum(map(_size, bare))
    if budget < 0:
        raise UsageError(
            f"the tables alone pass {PAGE_BYTES / 1e6:g} MB; report fewer runs at once"
        )
    with_sheets, size = sheets(runs, budget * SHEETS_SHARE)
    shown = galleries(runs, budget - size)
    left_out = videos - sum(gallery.videos for gallery in shown) + all_sheets - len(with_sheets)
    return template.generate(values, galleries=shown, sheets=with_sheets, left_out=left_out)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _colour(number: int) -> str:
    return COLOURS[number] if number < len(COLOURS) else f"hsl({number * 137} 60% 45%)"


def _cost_charts(runs: list[RunRecord], colours: list[str]) -> list[str]:
    """Runs that were scored in different ways get a chart each."""
    by_method: dict[tuple[str, object], list[tuple[str, Rows]]] = {}
    for run, colour in zip(runs, colours, strict=True):
        if rows := at_the_end(run.scores):
            method = main_score(rows), frozenset(run.scored_with.items())
            by_method.setdefault(method, []).append((colour, rows))
    return [Markup(chart_of_several(score, series)) for (score, _), series in by_method.items()]


def _curves(settings: list[Setting], budget: float) -> tuple[dict[str, list[str]], int]:
    """Return the charts by group, training's first, and how many do not fit."""
    by_metric: dict[str, dict[str, list[Points]]] = {}  # then by colour: each seed's curve
    for number, setting in enumerate(settings):
        for metric, points in (item for run in setting.runs for item in run.curves.items()):
            if finite := [point for point in points if math.isfinite(point[1])]:
                by_metric.setdefault(metric, {}).setdefault(_colour(number), []).append(finite)
    counts = [len(curves) for by_colour in by_metric.values() for curves in by_colour.values()]
    max_points = points_per_curve(sum(count + (count > 1) for count in counts))  # with the bands
    groups: dict[str, list[str]] = {}
    for metric in sorted(by_metric, key=lambda metric: _group_of(metric) != "training"):
        figure = _chart(metric, by_metric[metric], max_points)
        budget -= _size(figure)
        if budget < 0:
            break
        groups.setdefault(_group_of(metric), []).append(figure)
    return groups, len(by_metric) - sum(map(len, groups.values()))


def _chart(metric: str, by_colour: dict[str, list[Points]], max_points: int) -> str:
    lines, bands = {}, {}
    for colour, curves in by_colour.items():
        seeds = [thinned(points, max_points) for points in curves]
        if len(seeds) == 1:
            lines[colour] = seeds[0]
        else:
            lines[colour], bands[colour] = joined(seeds)
    return chart(metric, lines, bands)


def _group_of(metric: str) -> str:
    if "/" in metric:
        return metric.partition("/")[0]
    if "loss" in metric or "norm" in metric:
        return "training"
    return "other"


def _profiles(runs: list[RunRecord]) -> list[_Profile]:
    profiles = []
    for run in runs:
        for rank, regions in run.regions.items():
            seconds = sum(region["seconds"] for region in regions if region["depth"] == 0)
            profiles.append(_Profile(run.name, rank, regions, seconds or 1))
    return profiles


def _recipe_keys(runs: list[RunRecord], first: list[str]) -> dict[str, list[str]]:
    """Return each run's value by key: all keys of one run, or those in which runs differ."""
    by_key = {}
    for key in dict.fromkeys([*first, *sorted({key for run in runs for key in run.recipe})]):
        values = [_value(run, key) for run in runs]
        if len(runs) == 1 or len(set(values) - {""}) > 1:
            by_key[key] = values
    return by_key


def _value(run: RunRecord, key: str) -> str:
    values = run.swept if key in run.swept else run.recipe
    if key not in values:
        return "absent" if run.recipe else ""  # the run has not started
    return json.dumps(values[key], ensure_ascii=False)
