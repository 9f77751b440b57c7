"""The record of the files that `before_after` writes: the step that they show, and checksums.

A finished run may be extended, so its recipe cannot tell that step.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fvtrain import write_file
from fvtrain_plugins.data.digests import file_sha256

FOLDER, RECORD = "samples", "closing.json"
SCORES, CHART, SHEET = "scores.json", "scores.svg", "contact_sheet.png"
ANIMATION = "animation.png"


class ClosingFiles(NamedTuple):
    step: int
    files: dict[str, Path]  # the unchanged ones, by name
    changed: list[str]


def record(run_folder: Path, step: int, names: Iterable[str], made_from: object) -> None:
    """Record the files just written, and delete those left from an earlier end of the run."""
    folder = run_folder / FOLDER
    checksums = {name: file_sha256(folder / name) for name in names}
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for name, path in read(run_folder).files.items():
            if name not in checksums:
                path.unlink()
    content = {"step": step, "sha256": checksums, "made_from": made_from}
    write_file(folder / RECORD, json.dumps(content, indent=1))


def read(run_folder: Path) -> ClosingFiles:
    folder = run_folder / FOLDER
    content = json.loads((folder / RECORD).read_bytes())
    checksums = content["sha256"]
    present = [path for path in folder.iterdir() if path.name in checksums]
    files = {path.name: path for path in present if file_sha256(path) == checksums[path.name]}
    changed = [path.name for path in present if path.name not in files]
    return ClosingFiles(int(content["step"]), files, sorted(changed))
