"""The folder that `sample` fills with numbered videos, and their list, `prompts.jsonl`.

Several jobs may fill one folder at once. Until it ends, each keeps a journal of its videos there,
so that repeating an interrupted command makes only the rest.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from fvtrain.system.outputs import append_file, claimed, refuse_foreign, writing_new
from fvtrain_plugins.data.digests import file_sha256

LISTING, JOURNAL = "prompts.jsonl", "journal.jsonl"


class NumberedFolder:
    def __init__(self, folder: Path, journal: Path) -> None:
        self.folder, self._journal = folder, journal
        names = (re.fullmatch(r"([0-9]+)\.mp4", path.name) for path in folder.iterdir())
        self.next_number = max((int(name[1]) for name in names if name), default=-1) + 1
        self.done: set[int] = set()  # indices into the job's prompts
        self._recover()

    def add(self, index: int, entry: dict[str, Any], write: Callable[[Path], None]) -> None:
        """Have `write` make the video of prompt `index`, and list it with `entry`."""
        paths = (self.folder / f"{number:05d}.mp4" for number in count(self.next_number))
        with writing_new(paths) as (path, draft):
            write(draft)
            entry = {"file": path.name} | entry
            # Before the video appears, or a kill could leave one that no job knows.
            line = {"place": index, "sha256": file_sha256(draft), "entry": entry}
            _append(self._journal, line)
        self.next_number = int(path.stem) + 1
        _append(self.folder / LISTING, entry)
        print(path, flush=True)

    def _recover(self) -> None:
        if not self._journal.exists():
            return
        listed = {json.dumps(entry) for entry in _lines(self.folder / LISTING)}
        # Of two lines with the same file name, only the later got that name.
        for name, line in {line["entry"]["file"]: line for line in _lines(self._journal)}.items():
            path = self.folder / name
            if path.is_file() and file_sha256(path) == line["sha256"]:
                self.done.add(line["place"])
                if json.dumps(line["entry"]) not in listed:
                    _append(self.folder / LISTING, line["entry"])
                print(path, flush=True)


def refuse_foreign_listing(folder: Path) -> None:
    """Refuse to append to a user's file of prompts that has the listing's name."""
    refuse_foreign(folder / LISTING, _is_listing, "the list of videos that `sample` keeps")


@contextmanager
def numbered_folder(folder: Path, job: str) -> Iterator[NumberedFolder]:
    """Open `folder` for the job whose inputs have the digest `job`."""
    job_folder = folder / f".unfinished-{job[:16]}"
    try:
        with claimed(job_folder):
            yield NumberedFolder(folder, job_folder / JOURNAL)
            (job_folder / JOURNAL).unlink(missing_ok=True)
    finally:
        with suppress(OSError):  # it stays if it has a journal
            job_folder.rmdir()


def _is_listing(path: Path) -> bool:
    first = next(_lines(path), None)
    if first is None:
        return path.stat().st_size == 0
    return isinstance(first, dict) and first.keys() >= {"file", "prompt", "schedule", "seed"}


def _lines(path: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # cut short by a power failure
                yield json.loads(line)


def _append(path: Path, line: dict[str, Any]) -> None:
    append_file(path, f"{json.dumps(line)}\n".encode())
