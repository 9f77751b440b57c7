"""Reads `train_log.jsonl`, which an editor, a full disk or a kill may have damaged in places."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LOG = "train_log.jsonl"
MAX_WARNINGS = 5


def entries_of(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each valid entry, after the offset of its line."""
    start = damaged = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (entry := _entry(line)) is not None:
                yield start, entry
            # A last line with no newline is still being written, or was cut short by a kill.
            elif line.endswith(b"\n"):
                damaged += 1
                if damaged <= MAX_WARNINGS:
                    fault = "damaged" if line.strip() else "blank"
                    warn(f"warning: {path}, line {number} is {fault}, and is passed over")
            start += len(line)
    if damaged > MAX_WARNINGS:
        warn(f"warning: so are {damaged - MAX_WARNINGS} more lines of {path}")


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(entry, dict) and isinstance(entry.get("student_step"), int):
        return entry
    return None
