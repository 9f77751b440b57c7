"""One call whose activations are dropped, and made again when the backward asks for them.

It does what `torch.utils.checkpoint` does without re-entry. That spends some ten microseconds of
Python on each saved tensor, three times over, which is as long as a small block takes to run.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

# What to enter around the function. Its argument says whether this is the recomputation.
Surrounding = Callable[[bool], AbstractContextManager[object]]


class _HasAll(Exception):
    """Ends a recomputation at its last saved tensor."""


class RecomputedCall:
    def __init__(
        self, function: Callable[[], object], inputs: list[Tensor], surrounding: Surrounding
    ) -> None:
        """`inputs` are the tensors that `function` reads, and that must not change meanwhile."""
        self.function, self.surrounding = function, surrounding
        self.versions = [(tensor, tensor._version) for tensor in inputs]
        self.gpus = list({tensor.device for tensor in inputs if tensor.is_cuda})
        self.random_states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]
        kind = "cuda" if self.gpus else "cpu"
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.shapes: list[torch.Size] = []  # of the tensors that the forward would have saved
        self.recomputed: dict[int, Tensor] = {}

    def __call__(self) -> object:
        with saved_tensors_hooks(self._drop, self._fetch), self.surrounding(False):
            return self.function()

    def _drop(self, tensor: Tensor) -> int:
        self.shapes.append(tensor.shape)
        return len(self.shapes) - 1

    def _fetch(self, number: int) -> Tensor:
        if number not in self.recomputed:
            self._recompute()
        return self.recomputed.pop(number)

    def _recompute(self) -> None:
        if any(tensor._version != version for tensor, version in self.versions):
            raise CheckpointError("an input of a recomputed block has been changed in place")
        found: list[Tensor] = []

        def keep(tensor: Tensor) -> None:
            found.append(tensor.detach())
            if len(found) == len(self.shapes):
                raise _HasAll

        hooks = saved_tensors_hooks(keep, lambda nothing: nothing)
        with self._as_it_was(), hooks, self.surrounding(True), suppress(_HasAll):
            self.function()
        if [tensor.shape for tensor in found] != self.shapes:
            raise CheckpointError("a block saved other tensors in its recomputation than at first")
        self.recomputed = dict(enumerate(found))
        found.clear()  # the graph that was just built holds `keep`, and so this list

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with torch.random.fork_rng(self.gpus), torch.enable_grad(), torch.autocast(*self.autocast):
            torch.set_rng_state(self.random_states[0])
            for gpu, state in zip(self.gpus, self.random_states[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            yield
