"""Orders a dataset of many shapes into updates of one shape each, addressed by their number."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fvtrain import Random
from fvtrain_plugins.data.parquet_store import FooterCache, Group, RowStore
from fvtrain_plugins.protocols.family import Shape


@dataclass(frozen=True)
class BucketRule:
    """How a row's bucket follows from the shape of one of its tensors."""

    column: str
    bucket_of: Callable[[Sequence[int]], Shape]

    def groups(self, files: Sequence[Path], footers: FooterCache) -> dict[Shape, list[Group]]:
        """Return the row groups that hold each bucket's rows."""
        groups: defaultdict[Shape, list[Group]] = defaultdict(list)
        for number, path in enumerate(files):
            with footers.opened(path) as file:
                for group in range(file.num_row_groups):
                    table = file.read_row_group(group, columns=[self.column], use_threads=False)
                    counts = Counter(map(self.bucket_of, table.column(0).to_pylist()))
                    for bucket, count in counts.items():
                        groups[bucket].append((number, group, count))
        return dict(sorted(groups.items()))

    def rows_in(self, bucket: Shape, columns: dict[str, Any]) -> list[int]:
        shapes = columns[self.column]
        return [row for row, shape in enumerate(shapes) if self.bucket_of(shape) == bucket]


class Update(NamedTuple):
    shape: Shape
    store: RowStore
    positions: range  # in that store


class _UpdatePlan:
    """The updates at one batch size, from `epoch` on, with `taken` rows of each bucket used."""

    def __init__(
        self, sizes: np.ndarray, batch: int, random: Random, epoch: int, taken: np.ndarray
    ) -> None:
        self.sizes, self.batch, self.random = sizes, batch, random
        self.epoch, self.taken = epoch, taken
        self.updates_per_epoch = int(self._updates(sizes).sum())
        self._left_in_first = int(self._updates(sizes - taken).sum())
        self._schedule = lru_cache(maxsize=2)(self._shuffle)  # prefetching reaches the next epoch

    def lookup(self, number: int) -> tuple[int, int, int]:
        """Return an update's epoch, its bucket, and how many of that bucket's rows precede it."""
        epoch, slot = self._locate(number)
        bucket, first = self._schedule(epoch)[slot].tolist()
        return epoch, bucket, first

    def continued(self, updates: int, batch: int) -> "_UpdatePlan":
        """Return the plan that follows the first `updates` with another batch size."""
        epoch, slot = self._locate(updates)
        counts = np.bincount(self._schedule(epoch)[:slot, 0], minlength=len(self.sizes))
        taken = np.minimum(self._taken_in(epoch) + counts * self.batch, self.sizes)
        return _UpdatePlan(self.sizes, batch, self.random, epoch, taken)

    def _updates(self, rows: np.ndarray) -> np.ndarray:
        updates: np.ndarray = -(-rows // self.batch)
        return updates

    def _taken_in(self, epoch: int) -> np.ndarray:
        return self.taken if epoch == self.epoch else np.zeros_like(self.taken)

    def _locate(self, number: int) -> tuple[int, int]:
        if number < self._left_in_first:
            return self.epoch, number
        epochs, slot = divmod(number - self._left_in_first, self.updates_per_epoch)
        return self.epoch + 1 + epochs, slot

    def _shuffle(self, epoch: int) -> np.ndarray:
        seen = self._taken_in(epoch).copy()
        unshuffled = np.repeat(np.arange(len(seen)), self._updates(self.sizes - seen))
        count = len(unshuffled)
        schedule = np.empty((count, 2), np.int64)
        for slot in range(count):
            bucket = unshuffled[self.random.shuffled(epoch * count + slot, count)]
            schedule[slot] = bucket, seen[bucket]
            seen[bucket] += self.batch
        return schedule


class BucketOrder:
    """An epoch has every sample once: a bucket's last update is short, and is not filled up."""

    def __init__(self, store: RowStore, rule: BucketRule, batch: int, random: Random) -> None:
        self.stores = {
            shape: store.part(groups, partial(rule.rows_in, shape), random.at(*shape))
            for shape, groups in rule.groups(store.files, store.footers).items()
        }
        self.shapes = list(self.stores)
        sizes = np.array([part.size for part in self.stores.values()])
        self._plan = _UpdatePlan(sizes, batch, random.at("buckets"), 0, np.zeros_like(sizes))
        self._first_number = 0
        self.updates_per_epoch = self._plan.updates_per_epoch

    def resume_after(self, earlier: Sequence[tuple[int, int]], number: int) -> None:
        """Let update `number` follow `earlier`: pairs of a count of updates and a batch size."""
        batches = [*(batch for _, batch in earlier), self._plan.batch]
        plan = self._plan.continued(0, batches[0])
        for (updates, _), batch in zip(earlier, batches[1:], strict=True):
            plan = plan.continued(updates, batch)
        self._plan, self._first_number = plan, number

    def update(self, number: int) -> Update:
        epoch, bucket, first = self._plan.lookup(max(0, number - self._first_number))
        store = self.stores[self.shapes[bucket]]
        positions = range(epoch * store.size, (epoch + 1) * store.size)
        return Update(self.shapes[bucket], store, positions[first : first + self._plan.batch])
