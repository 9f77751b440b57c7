"""Shows the progress of a long sampling job."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fvtrain import Run
from fvtrain.system.progress import progress_bar

SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(
    run: Run, what: str, total: int, unit: str = "videos"
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each finished count: a bar on a terminal, or else lines."""
    has_bar = run.shows_notes and not run.training and sys.stderr.isatty()  # training draws one
    done, last_line = 0, time.monotonic()
    with progress_bar(what, total, shown=has_bar, on_stderr=True) as update:

        def advance(count: int) -> None:
            nonlocal done, last_line
            done += count
            update(completed=done)
            if not has_bar and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                run.note(f"{what}: {done} of {total} {unit}")
                last_line = time.monotonic()

        yield advance
