"""Keeps a pass over a mapped weight file from leaving the whole file in the process's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fvtrain import LazyTensor

Load = Callable[[], dict[str, Any]]  # maps a file, and returns its tensors

_ONE_AT_A_TIME = ContextVar("one_at_a_time", default=False)


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """The tensors of a file that is opened in here are lazy, and are let go of after their use."""
    token = _ONE_AT_A_TIME.set(True)
    try:
        yield
    finally:
        _ONE_AT_A_TIME.reset(token)


def mapped(load: Load) -> dict[str, Any]:
    if not _ONE_AT_A_TIME.get():
        return load()
    leaves, layout = tree_flatten(load())
    file = _Remapped(load, max((x.nbytes for x in leaves if isinstance(x, Tensor)), default=0) // 2)
    lazy = [
        LazyTensor(x.shape, x.dtype, partial(file.read, number)) if isinstance(x, Tensor) else x
        for number, x in enumerate(leaves)
    ]
    return dict(tree_unflatten(lazy, layout))


class _Remapped:
    """Pages that have been read count as the process's until their mapping goes."""

    def __init__(self, load: Load, budget: int) -> None:
        self.load, self.budget = load, budget
        self.leaves: list[Tensor] = []
        self.touched = 0

    def read(self, number: int, rows: Any) -> Tensor:
        self.leaves = self.leaves or tree_leaves(self.load())
        values = self.leaves[number][rows]
        self.touched += values.nbytes
        if self.touched > self.budget:
            self.leaves, self.touched = [], 0
        return values
