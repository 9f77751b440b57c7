"""Memory-maps weight files, optionally without keeping what has been read in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fvtrain.tensors.lazy import LazyTensor
from fvtrain.tensors.mapped_files import note_file_offset, read_rows

Load = Callable[[], dict[str, Any]]  # maps a file, and returns its tensors

LEAST_BUDGET = 2**22  # bytes read between mappings, as each one parses the file's header again
_ONE_AT_A_TIME = ContextVar("one_at_a_time", default=False)


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """Make the files that are opened in this block lazy: a tensor is freed after each use."""
    token = _ONE_AT_A_TIME.set(True)
    try:
        yield
    finally:
        _ONE_AT_A_TIME.reset(token)


def mapped(path: Path, map_file: Load, offsets: Sequence[int]) -> dict[str, Any]:
    """Map a file. `offsets` has each tensor's first byte, in the order of `map_file`'s result."""

    def load() -> dict[str, Any]:
        stored = map_file()
        for tensor, offset in zip(tensors_in(stored), offsets, strict=True):
            note_file_offset(tensor, path, offset)
        return stored

    if not _ONE_AT_A_TIME.get():
        return load()
    leaves, layout = tree_flatten(load())
    largest = max((leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)), default=0)
    file = _Remapped(load, max(largest // 2, LEAST_BUDGET))
    lazy = [
        LazyTensor(x.shape, x.dtype, partial(file.read, number)) if isinstance(x, Tensor) else x
        for number, x in enumerate(leaves)
    ]
    return dict(tree_unflatten(lazy, layout))


def tensors_in(stored: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(stored) if isinstance(leaf, Tensor)]


class _Remapped:
    """Maps a file anew after `budget` bytes, as pages that were read stay resident until then."""

    def __init__(self, load: Load, budget: int) -> None:
        self.load, self.budget = load, budget
        self.leaves: list[Tensor] = []
        self.bytes_read = 0

    def read(self, number: int, rows: Any) -> Tensor:
        self.leaves = self.leaves or tree_leaves(self.load())
        values = read_rows(self.leaves[number], rows)
        self.bytes_read += values.nbytes
        if self.bytes_read > self.budget:
            self.leaves, self.bytes_read = [], 0
        return values
