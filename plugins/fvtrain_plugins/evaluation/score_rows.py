"""The rows of `eval`'s result: one for each schedule, and two more where its videos are long."""

import math
from collections.abc import Iterable, Mapping

END, DRIFT = " end", " drift"  # appended to a schedule, to label its further rows
LOW, HIGH = "_low", "_high"  # appended to a score's name, for the bounds of its interval
WITH_INTERVAL = ("", LOW, HIGH)


def without_intervals(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.endswith((LOW, HIGH))]


def at_the_end(rows: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Return one row for each schedule, with its cost. A long video has its end's scores."""
    schedules = [label for label in rows if not label.endswith((END, DRIFT))]
    return {label: rows[label] | rows.get(label + END, {}) for label in schedules}


def for_json(rows: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float | None]]:
    """Write undefined scores as null, such as a ratio for videos that are all alike."""
    return {
        label: {name: score if math.isfinite(score) else None for name, score in row.items()}
        for label, row in rows.items()
    }


def from_json(rows: Mapping[str, Mapping[str, float | None]]) -> dict[str, dict[str, float]]:
    return {
        label: {name: math.nan if score is None else float(score) for name, score in row.items()}
        for label, row in rows.items()
    }


def with_drift(rows: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Add a drift row after each end row: its scores minus the start's, without intervals."""
    result = {}
    for label, row in rows.items():
        result[label] = row
        if label.endswith(END):
            schedule = label.removesuffix(END)
            scores = without_intervals(row)
            result[schedule + DRIFT] = {name: row[name] - rows[schedule][name] for name in scores}
    return result
