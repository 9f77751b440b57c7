"""Moves what a checkpointed block keeps, its input and its attention's output, to the host."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fvtrain.tensors.transfers import HostCopy


class OffloadedCalls:
    """The order of a model's block calls, which the backward pass goes through in reverse."""

    def __init__(self) -> None:
        # Weak, so that a call's memory is freed with its graph.
        self.latest: Callable[[], HostCopy | None] = lambda: None

    def add(self, copy: HostCopy) -> Callable[[], HostCopy | None]:
        """Return the copy before this one. It has had a whole block's time to reach the host."""
        previous, self.latest = self.latest, weakref.ref(copy)
        if earlier := previous():
            earlier.free_device()
        return previous


class OffloadedCall:
    """Call it once for the forward, and again to recompute. `kept` holds attention's results."""

    def __init__(
        self,
        block: nn.Module,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        kept: deque[Any],
        calls: OffloadedCalls,
    ) -> None:
        self._block, self._kept, self._calls = block, kept, calls
        self._arguments: dict[Any, Any] = dict(enumerate(inputs)) | keywords
        self._positional = len(inputs)
        # The first tensor is the hidden state. The others are shared by all blocks.
        self._key = next(key for key, value in self._arguments.items() if isinstance(value, Tensor))
        self._needs_gradient = self._arguments[self._key].requires_grad
        self._copy: HostCopy | None = None

    def __call__(self) -> object:
        if self._copy:
            return self._run(self._fetch(self._copy))
        hidden = self._arguments.pop(self._key)
        result = self._run(hidden)
        leaves, self._layout = tree_flatten(list(self._kept))
        self._kept.clear()
        self._moved = [index for index, leaf in enumerate(leaves) if _is_beside(leaf, hidden)]
        self._copy = HostCopy([hidden, *(leaves[index] for index in self._moved)])
        self._leaves = [None if index in self._moved else x for index, x in enumerate(leaves)]
        self._previous = self._calls.add(self._copy)
        return result

    def _fetch(self, copy: HostCopy) -> Tensor:
        hidden, *moved = copy.take()
        if earlier := self._previous():
            earlier.prefetch()
        leaves = dict(enumerate(self._leaves)) | dict(zip(self._moved, moved, strict=True))
        self._kept.extend(tree_unflatten(leaves.values(), self._layout))
        return hidden.detach().requires_grad_(self._needs_gradient)

    def _run(self, hidden: Tensor) -> object:
        arguments = self._arguments | {self._key: hidden}
        inputs = [arguments.pop(index) for index in range(self._positional)]
        return self._block(*inputs, **arguments)


def _is_beside(leaf: object, hidden: Tensor) -> bool:
    """Attention also returns sizes, empty masks and random seeds, which stay where they are."""
    return isinstance(leaf, Tensor) and leaf.device == hidden.device and leaf.numel() > 2
