"""A logger."""

import csv
from pathlib import Path
from typing import Any

from fvtrain import Run, hookimpl, writing


class CsvLog:
    """Writes `metrics.csv` into the run folder, with a row for each step and metric."""

    kind = "observer"  # it changes no result, so it may be added or dropped on a resume
    writes = ("metrics.csv",)  # so that no run starts over someone else's file of that name

    @hookimpl
    def on_start(self, run: Run) -> None:
        self.path, rows = run.directory / "metrics.csv", []
        if not run.is_main:
            return
        if run.step and self.path.exists():
            # A killed run may have logged steps after its last checkpoint, the last one in part.
            logged = list(csv.reader(self.path.read_text(encoding="utf-8").splitlines()))[1:]
            rows = [row for row in logged if len(row) == 3 and int(row[0]) <= run.step]
        with writing(self.path) as draft:  # a kill leaves the old file whole
            _append(draft, [("step", "name", "value"), *rows])

    @hookimpl
    def log_metrics(self, run: Run, metrics: dict[str, Any]) -> None:
        if run.is_main:
            _append(self.path, [(run.step, name, value) for name, value in metrics.items()])


def _append(path: Path, rows: list[Any]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
