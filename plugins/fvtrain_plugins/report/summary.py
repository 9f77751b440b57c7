"""The report's first table: each run's settings, its scores and its final values."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fvtrain_plugins.report.runs import RunRecord

MOST_SETTINGS = 8
INTERVAL = ("_low", "_high")


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what it sorts by, if it is a number


class Row(NamedTuple):
    run: int
    schedule: str
    cells: list[Cell]


class Summary(NamedTuple):
    groups: dict[str, list[str]]  # the columns, under their headings
    rows: list[Row]  # one for each schedule that a run was scored with
    settings_left_out: int


def summary(runs: list[RunRecord], differences: dict[str, list[str]]) -> Summary:
    """`differences` has each run's value, for the keys in which they differ."""
    settings = list(differences)[:MOST_SETTINGS]
    scores = _names(row for run in runs for row in run.scores.values())
    finals = [name for name in _names(run.curves for run in runs) if _is_a_result(name)]
    methods, rows = _methods(runs), []
    for number, run in enumerate(runs):
        own = [_setting(differences[key][number]) for key in settings]
        last = {name: points[-1] for name, points in run.curves.items()}
        steps = _number(max((step for step, _ in last.values()), default=None))
        ends = [_number(last[name][1] if name in last else None) for name in finals]
        for schedule, row in (run.scores or {"": {}}).items():
            found = [
                Cell(schedule),
                _number(run.scored_step),
                *([Cell(methods[number])] if methods else ()),
                *(_number(row.get(n)) for n in scores),
            ]
            rows.append(Row(number, schedule, [*own, *(found if scores else ()), steps, *ends]))
    about_scores = ["schedule", "at step", *(["scored with"] if methods else ())]
    groups = {
        "settings": settings,
        "eval": [*about_scores, *scores] if scores else [],
        "last logged": ["step", *finals],
    }
    filled = {heading: columns for heading, columns in groups.items() if columns}
    return Summary(filled, rows, len(differences) - len(settings))


def _methods(runs: list[RunRecord]) -> list[str]:
    """What sets each run's way of scoring apart, or nothing if all were scored alike."""
    ways = [run.scored_with for run in runs if run.scores]
    keys = [key for key in _names(ways) if len({way.get(key) for way in ways}) > 1]
    texts = [
        ", ".join(f"{key} {run.scored_with[key]}" for key in keys if key in run.scored_with)
        for run in runs
    ]
    return texts if keys else []


def _names(tables: Iterable[Iterable[str]]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if not name.endswith(INTERVAL)]


def _is_a_result(metric: str) -> bool:
    return "loss" in metric or metric.startswith("scores/") or metric == "step_time_s"


def _number(value: float | None) -> Cell:
    if value is None:
        return Cell("")
    if not math.isfinite(value):
        return Cell("not finite")
    return Cell(f"{value:,}" if isinstance(value, int) else f"{value:.4g}", value)


def _setting(text: str) -> Cell:
    try:
        return Cell(text, float(text))
    except ValueError:
        return Cell(text)
