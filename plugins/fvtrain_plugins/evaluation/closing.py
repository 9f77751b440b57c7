"""The record of the files that end a run: the step that they show, and their checksums.

A finished run may be extended, so its recipe cannot tell which step they are of.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fvtrain import write_file

FOLDER, RECORD = "samples", "closing.json"
SCORES, CHART, SHEET = "scores.json", "scores.svg", "contact_sheet.png"


class Closing(NamedTuple):
    step: int
    files: dict[str, Path]  # by name, those that are still as they were written
    changed: list[str]


def record(run_folder: Path, step: int, names: Iterable[str], made_from: object) -> None:
    """Call it once the files are written. What only an earlier ending made is deleted."""
    folder = run_folder / FOLDER
    checksums = {name: _checksum(folder / name) for name in names}
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for name, path in read(run_folder).files.items():
            if name not in checksums:
                path.unlink()
    content = {"step": step, "sha256": checksums, "made_from": made_from}
    write_file(folder / RECORD, json.dumps(content, indent=1))


def read(run_folder: Path) -> Closing:
    folder = run_folder / FOLDER
    content = json.loads((folder / RECORD).read_bytes())
    checksums = content["sha256"]
    present = [path for path in folder.iterdir() if path.name in checksums]
    files = {path.name: path for path in present if _checksum(path) == checksums[path.name]}
    changed = [path.name for path in present if path.name not in files]
    return Closing(int(content["step"]), files, sorted(changed))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
