"""The results as a CSV file, for programs and spreadsheets."""

import csv
import io
from typing import Any

from fvtrain_plugins.report.results import SHORTFALLS, Results
from fvtrain_plugins.report.settings import value_text

ABOUT = ("schedule", "step", "scored_with", "n", "runs", *SHORTFALLS)
FORMULA_SIGNS = tuple("=+-@＝＋－＠")


def csv_text(results: Results) -> str:
    names = [*results.scores, *results.costs]
    statistics = [f"{name}_{part}" for name in names for part in ("mean", "std")]
    lines: list[list[Any]] = [[*results.keys, *ABOUT, *statistics, "estimated", "folders"]]
    for row in results.rows:
        line = [*row.setting.values.values(), row.schedule, row.step, row.scored_with]
        line += [len(row.runs), len(row.setting.runs), *row.shortfalls.values()]
        for name in results.scores:
            line += row.scores.get(name, (None, None))
        for name in results.costs:
            line += row.costs.get(name, (None, None))
        folders = "; ".join(run.name for run in row.runs or row.setting.runs)
        estimated = " ".join(name for name in results.costs if name in row.estimated)
        lines.append([*line, estimated, folders])
    file = io.StringIO()
    csv.writer(file).writerows(map(_cell, line) for line in lines)
    text = file.getvalue()
    # Excel needs the mark to read UTF-8. Other readers may take it for part of the first name.
    return text if text.isascii() else "\ufeff" + text


def is_ours(start: bytes) -> bool:
    return ",".join(ABOUT).encode() in start.partition(b"\n")[0]


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = value_text(value)
    is_risky = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(FORMULA_SIGNS)
    return "'" + text if is_risky else text
