"""What a run has logged so far, read back from its folder for a tracker that lacks it."""

import heapq
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from fvtrain_plugins.loggers.log_file import LOG, entries_of

Message = tuple[Any, ...]  # a back end's method, the step, and the method's other arguments


def messages_until(folder: Path, step: int) -> Iterator[Message]:
    """Yield the messages up to `step` as a live run sends them: a step's videos come first."""
    messages = heapq.merge(_videos(folder), _scalars(folder), key=lambda message: message[1])
    return takewhile(lambda message: message[1] <= step, messages)


def last_logged_step(folder: Path) -> int:
    return max((step for _, step, _ in _scalars(folder)), default=0)


def finite_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: value
        for name, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def _scalars(folder: Path) -> Iterator[Message]:
    with suppress(OSError):  # the run may keep no log
        for _, entry in entries_of(folder / LOG, warn=lambda _: None):
            yield "scalars", entry["student_step"], finite_numbers(entry)


def _videos(folder: Path) -> Iterator[Message]:
    indices = folder.glob("samples/step_*/videos.json")
    for index in sorted(indices, key=lambda path: (len(path.parent.name), path)):
        with suppress(OSError, ValueError, KeyError, TypeError):  # that validation was lost
            step = int(index.parent.name.removeprefix("step_"))
            for entry in json.loads(index.read_bytes()):
                path = index.with_name(f"{entry['name']}.mp4")
                yield "video", step, f"validation/{entry['name']}", str(path), entry["caption"]
