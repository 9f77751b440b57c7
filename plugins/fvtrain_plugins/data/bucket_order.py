"""Deals a dataset of many shapes into updates of one shape each, by address."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fvtrain import Random
from fvtrain_plugins.api import Shape
from fvtrain_plugins.data.parquet_store import Footers, Group, RowStore


@dataclass(frozen=True)
class Sorting:
    """How a row's bucket follows from the shape of one of its tensors."""

    column: str
    bucket_of: Callable[[Sequence[int]], Shape]

    def groups(self, files: Sequence[Path], footers: Footers) -> dict[Shape, list[Group]]:
        """Where each bucket's rows are."""
        found: defaultdict[Shape, list[Group]] = defaultdict(list)
        for number, path in enumerate(files):
            with footers.opened(path) as file:
                for group in range(file.num_row_groups):
                    table = file.read_row_group(group, columns=[self.column], use_threads=False)
                    counts = Counter(map(self.bucket_of, table.column(0).to_pylist()))
                    for bucket, count in counts.items():
                        found[bucket].append((number, group, count))
        return dict(sorted(found.items()))

    def rows_in(self, bucket: Shape, columns: dict[str, Any]) -> list[int]:
        shapes = columns[self.column]
        return [row for row, shape in enumerate(shapes) if self.bucket_of(shape) == bucket]


class Update(NamedTuple):
    shape: Shape
    store: RowStore
    positions: range  # in that store


class BucketOrder:
    """An epoch has every sample once: a bucket's last update is short, and is not filled up."""

    def __init__(self, store: RowStore, sorting: Sorting, batch: int, random: Random) -> None:
        self.stores = {
            shape: store.part(groups, partial(sorting.rows_in, shape), random.at(*shape))
            for shape, groups in sorting.groups(store.files, store.footers).items()
        }
        self.shapes, self.batch, self.random = list(self.stores), batch, random.at("buckets")
        updates = [-(-part.size // batch) for part in self.stores.values()]
        self._unshuffled = np.repeat(np.arange(len(updates)), updates)
        self.updates_per_epoch = len(self._unshuffled)
        self._turns = lru_cache(maxsize=2)(self._shuffle)  # reading ahead reaches the next epoch

    def update(self, number: int) -> Update:
        epoch, slot = divmod(number, self.updates_per_epoch)
        bucket, earlier = self._turns(epoch)[slot].tolist()
        store = self.stores[self.shapes[bucket]]
        positions = range(epoch * store.size, (epoch + 1) * store.size)
        return Update(self.shapes[bucket], store, positions[earlier * self.batch :][: self.batch])

    def _shuffle(self, epoch: int) -> np.ndarray:
        """For each update, its bucket, and how many of that bucket's came before it."""
        count, seen = self.updates_per_epoch, [0] * len(self.shapes)
        turns = np.empty((count, 2), np.int64)
        for slot in range(count):
            bucket = self._unshuffled[self.random.shuffled(epoch * count + slot, count)]
            turns[slot] = bucket, seen[bucket]
            seen[bucket] += 1
        return turns
