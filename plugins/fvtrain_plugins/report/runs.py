"""Reads what a report shows out of run folders, which may still be training."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fvtrain import UsageError, walk
from fvtrain_plugins.loggers.log_file import entries_of


@dataclass
class RunRecord:
    name: str
    recipe: dict[str, Any]  # by dotted key
    curves: dict[str, list[tuple[int, float]]]
    videos: dict[tuple[str, str], dict[int, Path]]  # by name and caption, then by step
    regions: dict[str, list[dict[str, Any]]]  # by rank
    sheet: Path | None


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
    return RunRecord(
        name=name,
        recipe=_recipe(folder),
        curves=_curves(folder),
        videos=_videos(folder),
        regions=_regions(folder),
        sheet=sheet if sheet.is_file() else None,
    )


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
    log = folder / "train_log.jsonl"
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
