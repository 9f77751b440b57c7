"""Finds and reads rows of Parquet folders, lazily and without writing anything."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fvtrain import Random, UsageError
from fvtrain_plugins.data.columns import METADATA_KEY
from fvtrain_plugins.data.dataset_folder import FORMAT_VERSION, DatasetFolder
from fvtrain_plugins.data.media_files import visible_files

Group = tuple[int, int, int]  # the number of a file, one of its row groups, and a count of rows
RowFilter = Callable[[dict[str, Any]], list[int]]  # from a row group's columns, some of its rows
# Of cached footers as stored: some 20,000 row groups. Parsed, they take eight times as much.
FOOTER_BYTES = 2**25


@contextmanager
def opened(path: Path, footer: Any = None) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, metadata=footer, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        advice = ""
        if DatasetFolder.around(path):
            advice = "\nIf it is damaged, delete it and repeat the command that made the dataset"
        raise UsageError(f"{path} is not a readable Parquet file: {error}{advice}") from None


class FooterCache:
    """Opens files without parsing their footers again, which list every row group."""

    def __init__(self) -> None:
        self._footers: dict[Path, Any] = {}
        self._sizes: dict[Path, int] = {}
        self._bytes_left = FOOTER_BYTES

    @contextmanager
    def opened(self, path: Path) -> Iterator[Any]:
        with opened(path, self._footers.get(path)) as file:
            size = path.stat().st_size
            if self._sizes.setdefault(path, size) != size:
                raise UsageError(f"{path} has been replaced while this run was reading it")
            # Reads come in random order, so evicting one footer for another would gain nothing.
            if path not in self._footers and self._bytes_left > 0:
                self._footers[path] = file.metadata
                self._bytes_left -= file.metadata.serialized_size
            yield file


def find_files(folder: Path, follow_links: bool) -> list[Path]:
    if not folder.exists():
        raise UsageError(f"{folder} does not exist")
    return [folder] if folder.is_file() else list(visible_files(folder, "*.parquet", follow_links))


def record_of(file: Any, path: Path) -> dict[str, Any]:
    """Return how `preprocess` made the file. Empty if another program did."""
    try:
        record = dict(json.loads((file.schema_arrow.metadata or {}).get(METADATA_KEY, "{}")))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} has a damaged record of how it was made: {error}") from None
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise UsageError(f"{path} has format_version {record['format_version']}; upgrade fvtrain")
    return record


class RowStore:
    """An endless shuffled stream of rows, addressed by position.

    Parquet is read a row group at a time. So each epoch shuffles the groups, then the rows within
    every run of `window` groups: a rank reads a group once an epoch at most, in bounded memory.
    """

    def __init__(
        self,
        files: Sequence[Path],
        columns: list[str],
        window: int,
        random: Random,
        footers: FooterCache,
    ) -> None:
        self.footers = footers
        self.files, self.columns, self.window, self.random = files, columns, window, random
        groups = []
        for number, path in enumerate(files):
            with footers.opened(path) as file:
                sizes = [file.metadata.row_group(g).num_rows for g in range(file.num_row_groups)]
            groups += [(number, group, size) for group, size in enumerate(sizes) if size]
        self._set_groups(groups)
        self._row_filter: RowFilter | None = None
        self._loaded: OrderedDict[tuple[Path, int], dict[str, Any]] = OrderedDict()

    def part(self, groups: Sequence[Group], row_filter: RowFilter, random: Random) -> "RowStore":
        """Return a stream of only the filtered rows, which shares the cache of row groups."""
        part = copy(self)
        part._set_groups(groups)
        part._row_filter, part.random = row_filter, random
        return part

    def _set_groups(self, groups: Sequence[Group]) -> None:
        self.groups = np.array(groups, dtype=np.int64).reshape(-1, 3)
        self.size = int(self.groups[:, 2].sum())
        self._epoch = -1

    def locate(self, position: int) -> tuple[Path, int, int]:
        """Return the file, the row group, and the row's index among this stream's in it."""
        epoch, offset = divmod(position, self.size)
        if epoch != self._epoch:
            self._shuffle_groups(epoch)
        # The window's groups are those from `first` up to `end`, and its rows `low` up to `high`.
        first = self._slot(offset) // self.window * self.window
        end = min(first + self.window, len(self.groups))
        low, high = int(self._starts[first]), int(self._starts[end])
        offset = low + self.random.at("rows", epoch, first).shuffled(offset - low, high - low)
        slot = self._slot(offset)
        file, group, _ = self._order[slot].tolist()
        return self.files[file], group, offset - int(self._starts[slot])

    def read(self, position: int) -> tuple[str, dict[str, Any]]:
        """Return a row's place, for messages, and its values. Binary ones are views."""
        path, group, row = self.locate(position)
        values, columns = {}, self._group(path, group)
        if self._row_filter:
            row = self._row_filter(columns)[row]
        for name, column in columns.items():
            if name.endswith("_bytes"):
                values[name] = column[row].as_buffer() or b""
            else:
                values[name] = column[row]
        return f"{path}, row {row} of group {group}", values

    def _shuffle_groups(self, epoch: int) -> None:
        count = len(self.groups)
        order = [self.random.shuffled(epoch * count + slot, count) for slot in range(count)]
        self._epoch = epoch
        self._order = self.groups[order]
        self._starts = np.concatenate([[0], self._order[:, 2].cumsum()])

    def _group(self, path: Path, group: int) -> dict[str, Any]:
        """Return a row group's columns. The last `window` groups stay in memory."""
        if (path, group) not in self._loaded:
            while len(self._loaded) >= self.window:
                self._loaded.popitem(last=False)
            with self.footers.opened(path) as file:
                table = file.read_row_group(group, columns=self.columns, use_threads=False)
            self._loaded[path, group] = {
                name: column if name.endswith("_bytes") else column.to_pylist()
                for name, column in zip(table.column_names, table.columns, strict=True)
            }
        self._loaded.move_to_end((path, group))
        return self._loaded[path, group]

    def _slot(self, offset: int) -> int:
        return int(self._starts.searchsorted(offset, side="right")) - 1
