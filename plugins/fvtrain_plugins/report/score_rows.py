"""The rows of `eval`'s result: one for each schedule, and two more where its videos are long."""

from collections.abc import Mapping

END, DRIFT = " end", " drift"  # after a schedule, they name its further rows


def at_the_end(rows: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """One row for each schedule, with its cost. A long video has the scores of its end."""
    own = [label for label in rows if not label.endswith((END, DRIFT))]
    return {label: rows[label] | rows.get(label + END, {}) for label in own}
