"""The `jsonl` plugin: the run folder's log, with one JSON object per logged step."""

import json
import math
import os
from pathlib import Path
from typing import Any

from fvtrain import Run, hookimpl
from fvtrain_plugins.loggers.log_file import LOG, entries_of


class JsonlLog:
    """Writes `train_log.jsonl`. A resume cuts it back to the checkpoint."""

    kind = "observer"
    writes = (LOG,)

    def __init__(self) -> None:
        self.unwritten = b""

    @hookimpl
    def on_start(self, run: Run) -> None:
        if not run.is_main:
            return
        path = run.directory / LOG
        path.touch()
        os.truncate(path, self._length_to_keep(run, path) if run.step else 0)

    def _length_to_keep(self, run: Run, path: Path) -> int:
        last_entry = None
        for start, entry in entries_of(path, run.note):
            if entry["student_step"] > run.step:
                return start
            last_entry = start
        text = path.read_bytes()
        last_line = text.rfind(b"\n") + 1
        if last_entry == last_line:  # the entry is valid, and an editor has dropped its newline
            self.unwritten = b"\n"
            return len(text)
        return last_line

    @hookimpl
    def log_metrics(self, run: Run, metrics: dict[str, Any]) -> None:
        if not run.is_main:
            return
        valid = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        was_behind = len(self.unwritten) > 1
        self.unwritten += json.dumps(valid).encode() + b"\n"
        try:
            self._write(run)
        except OSError as error:
            if not was_behind:
                run.note(f"warning: {LOG} is kept in memory until it can be written: {error}")

    @hookimpl
    def on_save(self, run: Run) -> None:
        """The log must never be behind a checkpoint, even after a power cut."""
        if run.is_main:
            self._write(run, durably=True)

    @hookimpl(trylast=True)
    def teardown(self, run: Run, error: BaseException | None) -> None:
        """Fail a run that would end with lines still unwritten, as one with no saves could."""
        if self.unwritten and error is None:
            self._write(run, durably=True)

    def _write(self, run: Run, durably: bool = False) -> None:
        path = run.directory / LOG
        try:
            with path.open("ab", buffering=0) as file:
                while self.unwritten:
                    self.unwritten = self.unwritten[file.write(self.unwritten) :]
                if durably:
                    os.fsync(file.fileno())
        except OSError as error:
            error.filename = str(path)  # a failed `write` names none
            raise
