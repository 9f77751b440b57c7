"""How the ranks share the batches of an evaluation."""

from collections.abc import Iterator
from typing import TypeVar

from fvtrain import Run

T = TypeVar("T")


def rank_batches(run: Run, count: int, batch: int) -> Iterator[range]:
    """Yield this rank's batches of `count` items. The last may be empty."""
    for turn in range(0, count, batch * run.ranks.data_ranks):
        first = turn + run.ranks.data_rank * batch
        yield range(first, min(first + batch, count))


def has_results(run: Run, numbers: range) -> bool:
    """Whether this rank reports a batch. Of the ranks that share a sequence, the first does."""
    return bool(numbers) and run.ranks.rank % run.ranks.sequence == 0


def gather_results(run: Run, local: T | None) -> list[T]:
    """Return every rank's result for one batch, in order, on every rank."""
    return [result for result in run.ranks.gather(local) if result is not None]
