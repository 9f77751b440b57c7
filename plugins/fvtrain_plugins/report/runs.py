"""Reads what a report shows out of run folders, which may still be training."""

import json
import math
import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.evaluation import closing, eval_records
from fvtrain_plugins.evaluation.eval_records import DAMAGED_FILE_ERRORS
from fvtrain_plugins.evaluation.score_rows import from_json
from fvtrain_plugins.loggers.log_file import LOG, entries_of
from fvtrain_plugins.report import recipes
from fvtrain_plugins.report.chart import Points, points_per_curve, thinned
from fvtrain_plugins.report.finding import CONFIG, FoundRun, find_runs
from fvtrain_plugins.report.training_cost import Cost, CostLog
from fvtrain_plugins.sweeping.record import State, outcome_of


@dataclass
class RunRecord:
    name: str
    recipe: dict[str, Any]  # by dotted key; empty until the run starts
    seed: int | None = None
    state: State = "finished"
    sweep: Path | None = None
    swept: dict[str, Any] = field(default_factory=dict)  # its value of each of the sweep's keys
    observers: set[str] = field(default_factory=set)
    cost: Cost = field(default_factory=lambda: Cost({}, set()))  # up to the scored or last step
    curves: dict[str, Points] = field(default_factory=dict)  # only a last value may be NaN
    # By name and caption, then by step.
    videos: dict[tuple[str, str], dict[int, Path]] = field(default_factory=dict)
    regions: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by rank
    sheet: Path | None = None
    closing_step: int | None = None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by schedule
    scored_step: int | None = None
    scored_with: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> int | None:
        return max((int(points[-1][0]) for points in self.curves.values()), default=None)

    def warn(self, message: str) -> None:
        """Warn on the terminal, and on the page, which someone else may read."""
        self.warnings.append(message.removeprefix("warning: "))
        print(f"warning: {self.warnings[-1]}", file=sys.stderr)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Warn of a damaged file and go on, so that it does not cost a whole sweep's report."""
        try:
            yield
        except DAMAGED_FILE_ERRORS:
            self.warn(f"{path.parent.name}/{path.name} of {self.name} is damaged, and is left out")


def read_runs(paths: list[Path]) -> list[RunRecord]:
    """`paths` are absolute, and name runs, sweeps or folders of either."""
    found = find_runs(paths)
    root = os.path.commonpath([run.folder.parent for run in found])
    records = []
    for run in found:
        try:
            records.append(_read(run, str(run.folder.relative_to(root)), len(found)))
        except DAMAGED_FILE_ERRORS as error:
            raise UsageError(f"a record in {run.folder} is damaged: {error!r}") from None
    return records


def _read(run: FoundRun, name: str, runs: int) -> RunRecord:
    folder, outcome = run.folder, outcome_of(run.folder)
    record = RunRecord(name, {}, state=outcome.state)
    if outcome.message:
        record.warn(f"{name} has {outcome.state}: {outcome.message}")
    if run.point is None:
        _read_folder(record, folder, runs)
        return record
    record.sweep, record.swept, record.seed = folder.parent, run.point.setting, run.point.seed
    if (folder / CONFIG).exists():
        with record.reading(folder / CONFIG):
            _read_folder(record, folder, runs)
    return record


def _read_folder(record: RunRecord, folder: Path, runs: int) -> None:
    config = json.loads((folder / CONFIG).read_bytes())
    record.recipe, record.observers = recipes.leaves(config), recipes.observers(config, folder)
    record.seed = record.recipe.get(recipes.SEED)
    costs = CostLog(config.get("world_size", 1))
    _read_curves(record, folder, runs, costs)
    if record.state == "unfinished" and record.recipe.get("checkpoint.enabled") is False:
        has_ended = record.last_step == record.recipe["run.steps"]
        record.state = "finished" if has_ended else "unfinished"
    _read_videos(record, folder)
    _read_closing(record, folder)
    for path in eval_records.latest_first(folder / "eval"):
        with record.reading(path):
            stored = eval_records.read(path, record.recipe)
            record.scores, record.scored_step, record.scored_with = stored
            break
    for path in sorted(folder.glob("profile/regions_*.json")):
        with record.reading(path):
            record.regions[path.stem.removeprefix("regions_")] = json.loads(path.read_bytes())
    if step := record.scored_step if record.scores else record.last_step:
        record.cost = costs.until(step)


def _read_curves(record: RunRecord, folder: Path, runs: int, costs: CostLog) -> None:
    """Thin the curves at once, for a page of `runs` runs, so that only one log is in memory."""
    log = folder / LOG
    columns: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, ...
    last: dict[str, tuple[int, float]] = {}

    def warn(message: str) -> None:
        record.warn(message.replace(str(folder), record.name))

    for _, entry in entries_of(log, warn) if log.is_file() else ():
        step = entry.pop("student_step")
        costs.add(step, entry)
        for metric, value in entry.items():
            if value is None or isinstance(value, int | float):
                # The log has null for a value that is not finite.
                if (earlier := last.get(metric)) and math.isfinite(earlier[1]):
                    columns[metric].extend(earlier)
                last[metric] = step, math.nan if value is None else value
    size = points_per_curve(runs * len(last))
    for metric, point in last.items():
        column = columns[metric]
        record.curves[metric] = thinned([*zip(column[::2], column[1::2], strict=True), point], size)
    if not record.curves:
        cause = "is empty" if log.is_file() else "is not there; select plugins.jsonl"
        record.warn(f"{record.name} has no curves, as its {LOG} {cause}")


def _read_videos(record: RunRecord, folder: Path) -> None:
    for index in sorted(folder.glob("samples/step_*/videos.json")):
        with record.reading(index):
            step = int(index.parent.name.removeprefix("step_"))
            present = {path.name for path in index.parent.iterdir()}
            for entry in json.loads(index.read_bytes()):
                if (name := f"{entry['name']}.mp4") in present:
                    key = entry["name"], entry["caption"]
                    record.videos.setdefault(key, {})[step] = index.with_name(name)


def _read_closing(record: RunRecord, folder: Path) -> None:
    samples = folder / closing.FOLDER
    files: dict[str, Path] = {}
    if (samples / closing.RECORD).exists():
        with record.reading(samples / closing.RECORD):
            record.closing_step, files, changed = closing.read(folder)
            for name in {closing.SCORES, closing.SHEET}.intersection(changed):
                record.warn(f"samples/{name} of {record.name} has changed, and is left out")
    else:
        files = {path.name: path for path in samples.glob("*") if path.is_file()}
        record.closing_step = _unrecorded_closing_step(record, folder)
    record.sheet = files.get(closing.SHEET)
    if path := files.get(closing.SCORES):
        with record.reading(path):
            record.scores = from_json(json.loads(path.read_bytes())["after"])
            record.scored_step = record.closing_step


def _unrecorded_closing_step(record: RunRecord, folder: Path) -> int | None:
    """Infer the step for a run with no `closing.json`: its last, if it has come that far."""
    steps: int | None = record.recipe.get("run.steps")
    has_ended = record.last_step == steps or (folder / "checkpoint_final").is_dir()
    makes_them = any(key.startswith("plugins.before_after") for key in record.recipe)
    return steps if has_ended and makes_them else None
