"""The page's first tables: the results of each setting, and each run's scores and final values."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fvtrain_plugins.evaluation.score_rows import HIGH, LOW
from fvtrain_plugins.report import training_cost
from fvtrain_plugins.report.results import Results, Spread, names_in, rounded, scoring_differences
from fvtrain_plugins.report.runs import RunRecord
from fvtrain_plugins.report.settings import value_text

MAX_SETTINGS = 8  # in the table of runs


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what it sorts by, if it is a number
    warns: bool = False


class SummaryRow(NamedTuple):
    number: int  # of the run or the setting
    schedule: str
    cells: list[Cell]


class SummaryTable(NamedTuple):
    groups: dict[str, list[str]]  # the columns, under their headings
    rows: list[SummaryRow]  # one for each schedule that was scored
    settings_left_out: int = 0


Columns = list[tuple[str, list[Cell]]]  # each one's name, and its cells


def by_setting(results: Results) -> SummaryTable:
    rows, results = results.rows, results.for_reading()
    keys = [(key, [_value(row.setting.values[key]) for row in rows]) for key in results.keys]
    counts = [Cell(f"{len(row.runs)} of {len(row.setting.runs)}", len(row.runs)) for row in rows]
    groups: dict[str, Columns] = {
        "setting": keys,
        "seeds": [("n", counts), ("note", [Cell(row.note, warns=True) for row in rows])],
        "eval": [
            ("schedule", [Cell(row.schedule) for row in rows]),
            ("at step", [_number(row.step) for row in rows]),
            ("scored with", [Cell(row.scored_with) for row in rows]),
            *((name, [_spread(row.scores.get(name)) for row in rows]) for name in results.scores),
        ],
        "training cost": [
            (name, [_spread(row.costs.get(name), name in row.estimated) for row in rows])
            for name in results.costs
        ],
    }
    return _table(groups, [(row.number, row.schedule) for row in rows])


def by_run(
    runs: list[RunRecord], differences: dict[str, list[str]], keys: list[str]
) -> SummaryTable:
    """`differences` has each run's value, for the keys in which they differ. `keys` are shown."""
    places = [(number, label) for number, run in enumerate(runs) for label in run.scores or [""]]
    listed = [runs[number] for number, _ in places]
    rows = [runs[number].scores.get(label, {}) for number, label in places]
    methods, keys = (
        scoring_differences(runs),
        [key for key in keys if key in differences][:MAX_SETTINGS],
    )
    scores: Columns = [
        ("schedule", [Cell(label) for _, label in places]),
        ("at step", [_number(run.scored_step) for run in listed]),
        ("scored with", [Cell(methods[number]) for number, _ in places]),
    ]
    for name in names_in(rows):
        scores.append((name, [_number(row.get(name)) for row in rows]))
        scores.append(("95%", [_interval(row, name) for row in rows]))
    finals = [name for name in names_in(run.curves for run in runs) if _is_a_result(name)]
    groups: dict[str, Columns] = {
        "settings": [(key, [_setting(differences[key][n]) for n, _ in places]) for key in keys],
        "state": [("note", [_state(run) for run in listed])],
        "eval": scores,
        "training cost": [
            (name, [_cost(run.cost, name) for run in listed]) for name in training_cost.NAMES
        ],
        "last logged": [
            ("step", [_number(run.last_step) for run in listed]),
            *((name, [_last(run, name) for run in listed]) for name in finals),
        ],
    }
    return _table(groups, places)._replace(settings_left_out=len(differences) - len(keys))


def _table(groups: dict[str, Columns], places: list[tuple[int, str]]) -> SummaryTable:
    """Leave out the columns that are empty, but for a setting's key and the step."""
    headings: dict[str, list[str]] = {}
    kept = []
    for heading, columns in groups.items():
        for name, cells in columns:
            if heading == "setting" or name == "step" or any(cell.text for cell in cells):
                headings[heading] = [*headings.get(heading, ()), name]
                kept.append(cells)
    rows = [SummaryRow(*place, [cells[n] for cells in kept]) for n, place in enumerate(places)]
    return SummaryTable(headings, rows)


def _is_a_result(metric: str) -> bool:
    return "loss" in metric or metric.startswith("scores/") or metric == "step_time_s"


def _state(run: RunRecord) -> Cell:
    return Cell("" if run.state == "finished" else run.state, warns=True)


def _last(run: RunRecord, metric: str) -> Cell:
    return _number(run.curves[metric][-1][1] if metric in run.curves else None)


def _cost(cost: training_cost.Cost, name: str) -> Cell:
    spread = Spread(cost.values[name], None) if name in cost.values else None
    return _spread(spread, name in cost.estimated)


def _spread(spread: Spread | None, estimated: bool = False) -> Cell:
    if spread is None or not math.isfinite(spread.mean):
        return _number(spread.mean if spread else None)
    return Cell("≈ " * estimated + " ± ".join(rounded(spread)), spread.mean)


def _interval(row: Mapping[str, float], name: str) -> Cell:
    low, high = (row.get(name + suffix, math.nan) for suffix in (LOW, HIGH))
    return Cell(f"{low:.3g} to {high:.3g}", low) if math.isfinite(high - low) else Cell("")


def _number(value: float | None) -> Cell:
    if value is None:
        return Cell("")
    if not math.isfinite(value):
        return Cell("not finite")
    return Cell(f"{value:,}" if isinstance(value, int) else f"{value:.4g}", value)


def _value(value: Any) -> Cell:
    return _setting(value_text(value))


def _setting(text: str) -> Cell:
    try:
        return Cell(text, float(text))
    except ValueError:
        return Cell(text)
