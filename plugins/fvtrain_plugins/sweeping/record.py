"""A sweep's folder: `sweep.json`, which lists its runs, and how each run has ended.

This imports no torch, so that a report can read a sweep quickly.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fvtrain import UsageError, write_file

FORMAT_VERSION = 1
RECORD = "sweep.json"
FAILURE, CONSOLE = "failure.json", "console.log"  # in a run's folder
State = Literal["finished", "diverged", "failed", "unfinished", "not started"]


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    folder: str  # a direct child of the sweep's folder
    setting: dict[str, Any]  # the value of each swept key
    seed: int


@dataclass(frozen=True)
class Sweep:
    recipe: str  # its name
    grid: dict[str, list[Any]]  # each swept key with its values, in the user's order
    runs: list[Point]
    fixed: dict[str, Any] = field(default_factory=dict)  # the recipe's other keys


class Outcome(NamedTuple):
    state: State
    message: str = ""  # why it diverged or failed


def is_sweep(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def write(folder: Path, sweep: Sweep) -> None:
    content = {"format_version": FORMAT_VERSION, **asdict(sweep)}
    write_file(folder / RECORD, json.dumps(content, indent=1))


def read(folder: Path) -> Sweep:
    path = folder / RECORD
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError("it needs a newer fvtrain")
        grid = {key: list(values) for key, values in content["grid"].items()}
        runs = [_point(run, grid) for run in content["runs"]]
        return Sweep(str(content["recipe"]), grid, runs, dict(content.get("fixed", {})))
    except KeyError as error:
        raise UsageError(f"cannot read the sweep {path}: it lacks {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"cannot read the sweep {path}: {error}") from None


def _point(run: dict[str, Any], grid: dict[str, list[Any]]) -> Point:
    name = run["folder"]
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(f"'{name}' is not the name of a folder in it")
    return Point(name, {key: run["setting"][key] for key in grid}, int(run["seed"]))


def write_failure(run_folder: Path, outcome: Outcome) -> None:
    content = outcome._asdict() | {"trained": is_trained(run_folder)}
    write_file(run_folder / FAILURE, json.dumps(content, indent=1))


def outcome_of(run_folder: Path) -> Outcome:
    """How the run stands now. One that was trained, but could not be scored, has failed."""
    trained = is_trained(run_folder)
    try:
        failure = json.loads((run_folder / FAILURE).read_bytes())
        # A run that failed in training may have been finished by hand since.
        if failure["trained"] == trained:
            state: State = "diverged" if failure["state"] == "diverged" else "failed"
            return Outcome(state, str(failure["message"]))
    except (OSError, ValueError, KeyError, TypeError):
        pass
    if trained:
        return Outcome("finished")
    has_started = any((run_folder / name).exists() for name in (CONSOLE, "train_config.json"))
    return Outcome("unfinished" if has_started else "not started")


def is_trained(run_folder: Path) -> bool:
    return (run_folder / "checkpoint_final").is_dir()
