"""Prepares what `templates/page.html` shows of some runs."""

import json
from base64 import b64encode
from pathlib import Path
from typing import Any, NamedTuple

from fvtrain_plugins.report.chart import chart
from fvtrain_plugins.report.runs import RunRecord
from fvtrain_plugins.report.templating import FOLDER, TEMPLATES

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
MOST_STEPS, VIDEO_BYTES = 8, 100 * 2**20  # of videos shown side by side, and in the whole page
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
STYLE = (FOLDER / "style.css").read_text("utf-8")


class _VideoRow(NamedTuple):
    name: str
    caption: str
    videos: dict[int, str]  # in base64, by step


class _Gallery(NamedTuple):
    run: str
    sheet: str | None  # in base64
    steps: list[int]
    rows: list[_VideoRow]
    left_out: int  # rows for which there was no room


class _Profile(NamedTuple):
    run: str
    rank: str
    regions: list[dict[str, Any]]
    seconds: float  # of the outermost regions together


def render(runs: list[RunRecord]) -> str:
    filmed = [run for run in runs if run.videos or run.sheet]
    return TEMPLATES.get_template("page.html").render(
        policy=POLICY,
        style=STYLE,
        names=[run.name for run in runs],
        colours=[_colour(number) for number in range(len(runs))],
        curves=_curves(runs),
        galleries=[_gallery(run, room=VIDEO_BYTES / len(runs)) for run in filmed],
        profiles=_profiles(runs),
        settings=_settings(runs),
    )


def _colour(number: int) -> str:
    return COLOURS[number] if number < len(COLOURS) else f"hsl({number * 137} 60% 45%)"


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


def _gallery(run: RunRecord, room: float) -> _Gallery:
    """Takes rows of videos until they have filled `room` bytes."""
    steps = _steps_to_show(run)
    rows = []
    for (name, caption), files in run.videos.items():
        shown = {step: files[step] for step in steps if step in files}
        videos = {step: _base64(path) for step, path in shown.items()}
        rows.append(_VideoRow(name, caption, videos))
        room -= sum(path.stat().st_size for path in shown.values())
        if room < 0:
            break
    sheet = _base64(run.sheet) if run.sheet else None
    return _Gallery(run.name, sheet, steps, rows, left_out=len(run.videos) - len(rows))


def _steps_to_show(run: RunRecord) -> list[int]:
    """Evenly spread, with the first and the last."""
    steps = sorted({step for files in run.videos.values() for step in files})
    if len(steps) <= MOST_STEPS:
        return steps
    return [steps[n * (len(steps) - 1) // (MOST_STEPS - 1)] for n in range(MOST_STEPS)]


def _base64(path: Path) -> str:
    return b64encode(path.read_bytes()).decode()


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
