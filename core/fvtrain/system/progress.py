"""The progress bar of every command."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn


@contextmanager
def progress_bar(
    description: str,
    total: int,
    *,
    shown: bool,
    done: int = 0,
    on_stderr: bool = False,
    columns: Sequence[ProgressColumn] = (),
) -> Iterator[Callable[..., None]]:
    """Yield rich's `update` for one bar: call it with `advance`, `completed` or `description`."""
    if not shown:  # a disabled bar would still end with an empty line
        yield lambda **changes: None
        return
    columns = columns or (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=on_stderr), redirect_stdout=not on_stderr
    ) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda **changes: bar.update(task, **changes)
