"""The run folder's own log: one JSON object per logged step."""

import json
import math
import os
from typing import Any

from fvtrain import Run, hookimpl

NAME = "train_log.jsonl"


class JsonlLog:
    """Writes `train_log.jsonl`. A resume cuts it back to the checkpoint."""

    kind = "observer"

    @hookimpl
    def on_start(self, run: Run) -> None:
        if not run.is_main:
            return
        with (run.directory / NAME).open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file if run.step else ():
                # A kill can leave the last line torn.
                if not line.endswith(b"\n") or json.loads(line)["student_step"] > run.step:
                    break
                kept += len(line)
            file.truncate(kept)

    @hookimpl
    def log_metrics(self, run: Run, metrics: dict[str, Any]) -> None:
        if run.is_main:
            valid = {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in metrics.items()
            }
            with (run.directory / NAME).open("a", encoding="utf-8") as file:
                file.write(json.dumps(valid) + "\n")

    @hookimpl
    def on_save(self, run: Run) -> None:
        """The log must never be behind a checkpoint, even after a power cut."""
        if run.is_main:
            with (run.directory / NAME).open("a") as file:
                os.fsync(file.fileno())
