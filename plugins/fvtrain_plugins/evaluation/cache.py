"""Keeps the measures of reference videos on disk."""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from fvtrain import Run, write_file
from fvtrain_plugins.evaluation.measuring import Measures

VERSION = 3


class ReferenceCache:
    """One file for each batch, so that an interrupted `eval` resumes.

    A key holds every input of the measures. Its digest names the file, whose header has the key
    and a checksum, so that a renamed or damaged file counts as absent.
    """

    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.failed = False

    def read(self, key: object) -> Measures | None:
        try:
            with safe_open(self._path(key), "pt") as file:
                names, header = file.keys(), file.metadata()
                measures = {name: file.get_tensor(name).clone() for name in names}
        except (OSError, SafetensorError):
            return None
        return measures if header == _header(key, measures) else None

    def write(self, key: object, measures: Measures) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_file(self._path(key), save(measures, _header(key, measures)))
        except OSError as error:
            if not self.failed:
                self.run.note(f"warning: reference features are not cached: {error}")
            self.failed = True

    def _path(self, key: object) -> Path:
        return self.folder / f"{hashlib.sha256(_text(key).encode()).hexdigest()[:32]}.safetensors"


def _text(key: object) -> str:
    return json.dumps([VERSION, key], sort_keys=True)


def _header(key: object, measures: Measures) -> dict[str, str]:
    checksum = hashlib.sha256(save(measures)).hexdigest()
    # One entry, as safetensors writes several in an order that changes from process to process.
    return {"made_from": _text([key, checksum])}
