"""Writes the report: prepares what `templates/page.html` shows of some runs."""

import errno
import json
import math
from base64 import b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from fvtrain import UsageError, writing
from fvtrain.system.outputs import make_folder, refuse_foreign
from fvtrain_plugins.evaluation.cost_chart import Rows, chart_of_several, main_score
from fvtrain_plugins.evaluation.score_rows import at_the_end
from fvtrain_plugins.report.chart import Points, chart, points_per_curve
from fvtrain_plugins.report.galleries import encoded, galleries, sheets
from fvtrain_plugins.report.runs import RunRecord, read_runs
from fvtrain_plugins.report.summary import summary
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


def write_report(runs: Sequence[Path], output: Path | None = None) -> Path:
    """Write the page about these run folders, by default into the first, and return its path."""
    folders = [path.expanduser().resolve() for path in runs]
    records, output = read_runs(folders), output or folders[0] / "report.html"
    path = (make_folder(output.parent) / output.name).resolve()  # a link keeps pointing at it
    try:
        refuse_foreign(path, _is_report, "a report")
        with writing(path) as draft, draft.open("w", encoding="utf-8", errors="replace") as page:
            page.writelines(render(records))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(f"cannot write {output}: {error}") from None
    return output


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2**20).lstrip()
    if not start:  # as a full disk could leave it
        return path.suffix == ".html"
    return start.startswith(b"<!doctype html>") and HEADING in start


def render(runs: list[RunRecord]) -> Iterator[str]:
    """Return the page in pieces, with one video at a time in memory. `PAGE_BYTES` at most."""
    template, settings = TEMPLATES.get_template("page.html"), _settings(runs)
    curves, charts_left_out = _curves(runs, PAGE_BYTES * CURVES_SHARE)
    videos = sum(len(files) for run in runs for files in run.videos.values())
    all_sheets = sum(run.sheet is not None for run in runs)
    values = {
        "policy": POLICY,
        "style": STYLE,
        "script": SCRIPT,
        "encoded": encoded,
        "warnings": [warning for run in runs for warning in run.warnings],
        "summary": summary(runs, settings if len(runs) > 1 else {}),
        "cost_charts": _cost_charts(runs),
        "names": [run.name for run in runs],
        "colours": [_colour(number) for number in range(len(runs))],
        "curves": curves,
        "charts_left_out": charts_left_out,
        "profiles": _profiles(runs),
        "settings": settings,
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


def _cost_charts(runs: list[RunRecord]) -> list[str]:
    """Runs that were scored in different ways get a chart each."""
    by_method: dict[tuple[str, object], dict[str | None, Rows]] = {}
    for number, run in enumerate(runs):
        if rows := at_the_end(run.scores):
            method = main_score(rows), frozenset(run.scored_with.items())
            by_method.setdefault(method, {})[_colour(number)] = rows
    return [Markup(chart_of_several(score, series)) for (score, _), series in by_method.items()]


def _curves(runs: list[RunRecord], budget: float) -> tuple[dict[str, list[str]], int]:
    """Return the charts by group, training's first, and how many do not fit."""
    by_metric: dict[str, dict[str, Points]] = {}
    for number, run in enumerate(runs):
        for metric, points in run.curves.items():
            if finite := [point for point in points if math.isfinite(point[1])]:
                by_metric.setdefault(metric, {})[_colour(number)] = finite
    max_points = points_per_curve(sum(map(len, by_metric.values())))
    groups: dict[str, list[str]] = {}
    for metric in sorted(by_metric, key=lambda metric: _group_of(metric) != "training"):
        figure = chart(metric, by_metric[metric], max_points)
        budget -= _size(figure)
        if budget < 0:
            break
        groups.setdefault(_group_of(metric), []).append(figure)
    return groups, len(by_metric) - sum(map(len, groups.values()))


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
    """Return each run's value by key: all keys of one run, or those in which runs differ."""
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
