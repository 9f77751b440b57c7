"""Finds the runs behind the paths that `report` is given: runs, sweeps and folders of either."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fvtrain import UsageError
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.record import Point

CONFIG = "train_config.json"
MAX_DEPTH = 3  # of a run or a sweep below a given folder


class FoundRun(NamedTuple):
    folder: Path  # a sweep's run may have none yet
    point: Point | None  # its place in the sweep that holds it


def find_runs(paths: Iterable[Path]) -> list[FoundRun]:
    """Return each run once, in the order of `paths`, and a sweep's runs in the sweep's order."""

    @cache
    def points_of(folder: Path) -> dict[str, Point]:
        points = record.read(folder).runs if record.is_sweep(folder) else []
        return {point.folder: point for point in points}

    def runs_in(folder: Path, depth: int) -> Iterator[FoundRun]:
        point = points_of(folder.parent).get(folder.name)
        if point or (folder / CONFIG).is_file():
            yield FoundRun(folder, point)
        elif folder.is_dir() and (depth < MAX_DEPTH or points_of(folder)):
            others = sorted(path.name for path in folder.iterdir() if _may_hold_runs(path))
            for name in dict.fromkeys([*points_of(folder), *others]):
                yield from runs_in(folder / name, depth + 1)

    runs: dict[Path, FoundRun] = {}
    for path in paths:
        try:
            found = list(runs_in(path, 0))
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
        if not found:
            raise UsageError(f"{path} is no run folder, as it has no {CONFIG}, and holds no runs")
        for run in found:
            runs.setdefault(run.folder.resolve(), run)
    return list(runs.values())


def _may_hold_runs(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "lost+found"
