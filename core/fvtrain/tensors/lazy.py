"""A tensor that is read or computed when it is used, so that a whole model is never in memory."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Rows = slice | EllipsisType


class LazyTensor(Tensor):
    """`read(rows)` gives a slice of the first axis, or everything for `...`.

    Slicing rows reads only those. Any other operator reads all, and returns a plain tensor.
    """

    read: Callable[[Rows], Tensor]
    fp8_scale: Tensor | None = None  # if the values are fp8 codes times this: [1 or rows, 1]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[Rows], Tensor]
    ) -> "LazyTensor":
        host = torch.device("cpu")
        tensor = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=host)
        tensor.read = read
        return tensor

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, slice) and index.step is None:
            first, last, _ = index.indices(len(self))
            return self.read(slice(first, max(first, last)))
        return self.read(...)[index]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy[...], (args, kwargs or {}))
        return func(*args, **kwargs)
