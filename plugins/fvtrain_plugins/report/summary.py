"""The report's first table: each run's settings, its scores and its final values."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fvtrain_plugins.evaluation.score_rows import without_intervals
from fvtrain_plugins.report.runs import RunRecord

MAX_SETTINGS = 8


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what it sorts by, if it is a number


class SummaryRow(NamedTuple):
    run: int
    schedule: str
    cells: list[Cell]


class SummaryTable(NamedTuple):
    groups: dict[str, list[str]]  # the columns, under their headings
    rows: list[SummaryRow]  # one for each schedule that a run was scored with
    settings_left_out: int


def summary(runs: list[RunRecord], differences: dict[str, list[str]]) -> SummaryTable:
    """`differences` has each run's value, for the keys in which they differ."""
    settings = list(differences)[:MAX_SETTINGS]
    scores = _names(row for run in runs for row in run.scores.values())
    finals = [name for name in _names(run.curves for run in runs) if _is_a_result(name)]
    methods, rows = _methods(runs), []
    for number, run in enumerate(runs):
        setting_cells = [_setting(differences[key][number]) for key in settings]
        last = {name: points[-1] for name, points in run.curves.items()}
        steps = _number(max((step for step, _ in last.values()), default=None))
        final_cells = [_number(last[name][1] if name in last else None) for name in finals]
        for schedule, row in (run.scores or {"": {}}).items():
            score_cells = [
                Cell(schedule),
                _number(run.scored_step),
                *([Cell(methods[number])] if methods else ()),
                *(_number(row.get(n)) for n in scores),
            ]
            cells = [*setting_cells, *(score_cells if scores else ()), steps, *final_cells]
            rows.append(SummaryRow(number, schedule, cells))
    about_scores = ["schedule", "at step", *(["scored with"] if methods else ())]
    groups = {
        "settings": settings,
        "eval": [*about_scores, *scores] if scores else [],
        "last logged": ["step", *finals],
    }
    filled = {heading: columns for heading, columns in groups.items() if columns}
    return SummaryTable(filled, rows, len(differences) - len(settings))


def _methods(runs: list[RunRecord]) -> list[str]:
    """Return how each run's scoring differs from the others', or nothing if none does."""
    methods = [run.scored_with for run in runs if run.scores]
    keys = [key for key in _names(methods) if len({method.get(key) for method in methods}) > 1]
    texts = [
        ", ".join(f"{key} {run.scored_with[key]}" for key in keys if key in run.scored_with)
        for run in runs
    ]
    return texts if keys else []


def _names(tables: Iterable[Iterable[str]]) -> list[str]:
    return without_intervals(dict.fromkeys(name for table in tables for name in table))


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
