"""The rows of `eval`'s result: one for each schedule, and two more where its videos are long."""

import math
from collections.abc import Mapping

END, DRIFT = " end", " drift"  # after a schedule, they name its further rows


def at_the_end(rows: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """One row for each schedule, with its cost. A long video has the scores of its end."""
    own = [label for label in rows if not label.endswith((END, DRIFT))]
    return {label: rows[label] | rows.get(label + END, {}) for label in own}


def for_json(rows: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float | None]]:
    """A score can be undefined, as a ratio is for a model whose videos are all alike."""
    return {
        label: {name: score if math.isfinite(score) else None for name, score in row.items()}
        for label, row in rows.items()
    }


def from_json(rows: Mapping[str, Mapping[str, float | None]]) -> dict[str, dict[str, float]]:
    return {
        label: {name: math.nan if score is None else float(score) for name, score in row.items()}
        for label, row in rows.items()
    }
