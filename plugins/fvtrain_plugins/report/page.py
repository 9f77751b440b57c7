"""Prepares what `templates/page.html` shows of some runs."""

import json
from base64 import b64encode
from hashlib import sha256
from typing import Any, NamedTuple

from markupsafe import Markup

from fvtrain_plugins.report.chart import chart
from fvtrain_plugins.report.cost_chart import Rows, chart_of_several, main_score
from fvtrain_plugins.report.galleries import encoded, galleries
from fvtrain_plugins.report.runs import RunRecord
from fvtrain_plugins.report.score_rows import at_the_end
from fvtrain_plugins.report.summary import summary
from fvtrain_plugins.report.templating import FOLDER, TEMPLATES

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
MOST_STEPS, VIDEO_BYTES = 8, 100 * 2**20  # of videos shown side by side, and in the whole page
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


def render(runs: list[RunRecord]) -> str:
    settings, (shown, left_out) = _settings(runs), galleries(runs, MOST_STEPS, VIDEO_BYTES)
    return TEMPLATES.get_template("page.html").render(
        policy=POLICY,
        style=STYLE,
        script=SCRIPT,
        warnings=[warning for run in runs for warning in run.warnings],
        summary=summary(runs, settings if len(runs) > 1 else {}),
        cost_charts=_cost_charts(runs),
        names=[run.name for run in runs],
        colours=[_colour(number) for number in range(len(runs))],
        curves=_curves(runs),
        galleries=shown,
        left_out=left_out,
        sheets={run.name: encoded(run.sheet) for run in runs if run.sheet},
        profiles=_profiles(runs),
        settings=settings,
    )


def _colour(number: int) -> str:
    return COLOURS[number] if number < len(COLOURS) else f"hsl({number * 137} 60% 45%)"


def _cost_charts(runs: list[RunRecord]) -> list[str]:
    """Runs that were scored in different ways get a chart each."""
    by_score: dict[str, dict[str | None, Rows]] = {}
    for number, run in enumerate(runs):
        if rows := at_the_end(run.scores):
            by_score.setdefault(main_score(rows), {})[_colour(number)] = rows
    return [Markup(chart_of_several(score, series)) for score, series in by_score.items()]


def _curves(runs: list[RunRecord]) -> dict[str, list[str]]:
    """A chart for each metric, by group, with the training group first."""
    groups: dict[str, list[str]] = {"training": []}
    metrics = dict.fromkeys(metric for run in runs for metric in run.curves)
    for metric in metrics:
        lines = {
            _colour(number): run.curves[metric]
            for number, run in enumerate(runs)
            if metric in run.curves
        }
        groups.setdefault(_group_of(metric), []).append(chart(metric, lines))
    return {group: charts for group, charts in groups.items() if charts}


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


def _settings(runs: list[RunRecord]) -> dict[str, list[str]]:
    """Each run's value by key: all keys of a single run, or those in which several differ."""
    settings = {}
    for key in sorted({key for run in runs for key in run.recipe}):
        values = [_setting(run, key) for run in runs]
        if len(runs) == 1 or len(set(values)) > 1:
            settings[key] = values
    return settings


def _setting(run: RunRecord, key: str) -> str:
    if key not in run.recipe:
        return "absent"
    return json.dumps(run.recipe[key], ensure_ascii=False)
