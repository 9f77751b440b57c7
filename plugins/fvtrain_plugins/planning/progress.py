"""Shows how far a plan is, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fvtrain.system.progress import progress_bar

Progress = Callable[[str, int, int], None]  # takes a task, and its finished and total dry runs


def unseen(task: str, done: int, total: int) -> None:
    pass


@contextmanager
def plan_progress(shown: bool) -> Iterator[Progress]:
    """Yield a `Progress`: a bar on a terminal, or else a line for each task."""
    has_bar = shown and sys.stderr.isatty()
    with progress_bar("planning", 1, shown=has_bar, on_stderr=True) as update:

        def show(task: str, done: int, total: int) -> None:
            update(description=task, completed=done, total=total)
            if shown and not has_bar and not done:
                print(task, file=sys.stderr, flush=True)

        yield show
