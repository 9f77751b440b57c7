"""Reads what a report shows out of run folders, which may still be training."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fvtrain import UsageError, walk
from fvtrain_plugins.loggers.log_file import entries_of

LOG = "train_log.jsonl"


@dataclass
class RunRecord:
    name: str
    recipe: dict[str, Any]  # by dotted key
    curves: dict[str, list[tuple[int, float]]]
    videos: dict[tuple[str, str], dict[int, Path]]  # by name and caption, then by step
    regions: dict[str, list[dict[str, Any]]]  # by rank
    sheet: Path | None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by schedule
    scored_step: int | None = None
    warnings: list[str] = field(default_factory=list)


def read_runs(folders: list[Path]) -> list[RunRecord]:
    folders = list(dict.fromkeys(folders))
    root = os.path.commonpath([folder.parent for folder in folders])
    records = []
    for folder in folders:
        if not (folder / "train_config.json").is_file():
            raise UsageError(f"{folder} is no run folder: it has no train_config.json")
        try:
            records.append(_read(folder, str(folder.relative_to(root))))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"a record in {folder} is damaged: {error!r}") from None
    return records


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _read(folder: Path, name: str) -> RunRecord:
    sheet = folder / "samples" / "contact_sheet.png"
    record = RunRecord(
        name=name,
        recipe=_recipe(folder),
        curves=_curves(folder),
        videos=_videos(folder),
        regions=_regions(folder),
        sheet=sheet if sheet.is_file() else None,
    )
    record.scores, record.scored_step = _scores(folder, record.recipe)
    if not record.curves:
        cause = "is empty" if (folder / LOG).is_file() else "is not there; select plugins.jsonl"
        record.warnings.append(f"{name} has no curves, as its {LOG} {cause}")
        _warn(f"warning: {record.warnings[-1]}")
    return record


def _scores(folder: Path, recipe: dict[str, Any]) -> tuple[dict[str, dict[str, float]], int | None]:
    """Those of its latest `eval`, or else of the table that ended the run, with their step."""
    closing = folder / "samples" / "scores.json"
    if stored := sorted(folder.glob("eval/eval_*.json"), key=lambda path: (len(path.name), path)):
        latest = json.loads(stored[-1].read_bytes())
        rows, step = latest["scores"], latest["step"]
    elif closing.is_file():
        rows, step = json.loads(closing.read_bytes())["after"], recipe["run.steps"]
    else:
        return {}, None
    return {
        label: {n: float(x) for n, x in dict(row).items()} for label, row in dict(rows).items()
    }, step


def _recipe(folder: Path) -> dict[str, Any]:
    recipe = json.loads((folder / "train_config.json").read_bytes())["recipe"]
    leaves = {}
    for key, value in walk(recipe):
        if not isinstance(value, dict):
            leaves[".".join(key)] = value
        elif not value:
            leaves[".".join(key)] = "selected"
    return leaves


def _curves(folder: Path) -> dict[str, list[tuple[int, float]]]:
    log = folder / LOG
    if not log.is_file():
        return {}
    curves: dict[str, list[tuple[int, float]]] = {}
    for _, entry in entries_of(log, _warn):
        for metric, value in entry.items():
            if isinstance(value, int | float) and metric != "student_step":
                curves.setdefault(metric, []).append((entry["student_step"], value))
    return curves


def _videos(folder: Path) -> dict[tuple[str, str], dict[int, Path]]:
    videos: dict[tuple[str, str], dict[int, Path]] = {}
    for index in sorted(folder.glob("samples/step_*/videos.json")):
        step = int(index.parent.name.removeprefix("step_"))
        files = set(index.parent.glob("*.mp4"))
        for entry in json.loads(index.read_bytes()):
            path = index.parent / f"{entry['name']}.mp4"
            if path in files:
                videos.setdefault((entry["name"], entry["caption"]), {})[step] = path
    return videos


def _regions(folder: Path) -> dict[str, list[dict[str, Any]]]:
    return {
        path.stem.removeprefix("regions_"): json.loads(path.read_bytes())
        for path in sorted(folder.glob("profile/regions_*.json"))
    }
