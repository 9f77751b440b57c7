"""Reads whole tensors, or some of their rows, out of the shards that the ranks saved."""

import io
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from fvtrain.errors import UsageError
from fvtrain.formats.dcp_reader import DataOnlyReader
from fvtrain.tensors.lazy import LazyTensor


class Shards:
    """A DCP folder. `dcp.load` would read all of a tensor on every rank that asks for a part."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = DataOnlyReader(folder).read_metadata()
        self._chunk = lru_cache(maxsize=1)(self._load_chunk)  # rows are read a few at a time

    def tensors(self, keys: Mapping[str, str]) -> dict[str, Tensor]:
        """For each name, the tensor that is stored under its key."""
        tensors: dict[str, Tensor] = {}
        for name, key in keys.items():
            entry = self.index.state_dict_metadata[key]
            tensors[name] = LazyTensor(entry.size, entry.properties.dtype, partial(self._read, key))
        return tensors

    def _read(self, key: str, rows: Any) -> Tensor:
        entry = self.index.state_dict_metadata[key]
        if not entry.size:
            return self._load_chunk(key, entry.chunks[0].offsets)
        row_range = range(entry.size[0]) if rows is ... else range(rows.start, rows.stop)
        result = torch.empty(len(row_range), *entry.size[1:], dtype=entry.properties.dtype)
        for chunk in entry.chunks:
            start = chunk.offsets[0]
            first = max(start, row_range.start)
            last = min(start + chunk.sizes[0], row_range.stop)
            if first < last:
                index = [slice(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)]
                index[0] = slice(first - row_range.start, last - row_range.start)
                result[tuple(index)] = self._chunk(key, chunk.offsets)[first - start : last - start]
        return result

    def _load_chunk(self, key: str, offsets: torch.Size) -> Tensor:
        location = self.index.storage_data[MetadataIndex(key, offsets)]
        path = self.folder / Path(location.relative_path).name
        try:
            with path.open("rb") as file:
                file.seek(location.offset)
                stored = io.BytesIO(file.read(location.length))
            chunk: Tensor = torch.load(stored, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError) as error:
            raise UsageError(f"cannot read {key} from {path}: {error}") from None
        return chunk
