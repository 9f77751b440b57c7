"""Reads `train_log.jsonl`, which an editor, a full disk or a kill may have spoilt in places."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LOG = "train_log.jsonl"
MOST_WARNINGS = 5


def entries_of(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each sound entry, with the byte at which its line begins."""
    start = spoilt = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (entry := _entry(line)) is not None:
                yield start, entry
            # A last line with no end is still being written, or was torn by a kill.
            elif line.endswith(b"\n"):
                spoilt += 1
                if spoilt <= MOST_WARNINGS:
                    fault = "damaged" if line.strip() else "blank"
                    warn(f"warning: {path}, line {number} is {fault}, and is passed over")
            start += len(line)
    if spoilt > MOST_WARNINGS:
        warn(f"warning: so are {spoilt - MOST_WARNINGS} more lines of {path}")


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(entry, dict) and isinstance(entry.get("student_step"), int):
        return entry
    return None
