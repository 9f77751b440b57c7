"""Shows how far a long piece of sampling has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fvtrain import Run

SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(
    run: Run, what: str, total: int, unit: str = "videos"
) -> Iterator[Callable[[int], None]]:
    """Yield what to call with each count that is finished: a bar on a terminal, else lines."""
    # Training has a bar of its own.
    live = run.shows_notes and not run.training and sys.stderr.isatty()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=not live)
    task, done, last_line = bar.add_task(what, total=total), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        bar.update(task, completed=done)
        if not live and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            run.note(f"{what}: {done} of {total} {unit}")
            last_line = time.monotonic()

    if live:
        bar.start()
    try:
        yield advance
    finally:
        if live:
            bar.stop()
