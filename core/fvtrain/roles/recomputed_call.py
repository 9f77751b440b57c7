"""One call whose activations are dropped, and recomputed when the backward asks for them.

It does what `torch.utils.checkpoint` does without re-entry. PyTorch spends about 10 µs of
Python on each saved tensor, three times over, which is as long as a small block takes to run.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

# Returns the context for a call of the function. The argument is True in the recomputation.
MakeContext = Callable[[bool], AbstractContextManager[object]]


class _StopRecomputation(Exception):
    """Ends a recomputation at its last saved tensor."""


class RecomputedCall:
    def __init__(
        self, function: Callable[[], object], inputs: list[Tensor], make_context: MakeContext
    ) -> None:
        """`inputs` are the tensors that `function` reads, and that must not change meanwhile."""
        self.function, self.make_context = function, make_context
        self.versions = [(tensor, tensor._version) for tensor in inputs]
        self.gpus = list({tensor.device for tensor in inputs if tensor.is_cuda})
        self.random_states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]
        kind = "cuda" if self.gpus else "cpu"
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.shapes: list[torch.Size] = []  # of the tensors that the forward would have saved
        self.recomputed: dict[int, Tensor] = {}

    def __call__(self) -> object:
        with saved_tensors_hooks(self._drop, self._fetch), self.make_context(False):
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
        saved: list[Tensor] = []

        def keep(tensor: Tensor) -> None:
            saved.append(tensor.detach())
            if len(saved) == len(self.shapes):
                raise _StopRecomputation

        hooks = saved_tensors_hooks(keep, lambda packed: packed)
        with self._forward_state(), hooks, self.make_context(True), suppress(_StopRecomputation):
            self.function()
        if [tensor.shape for tensor in saved] != self.shapes:
            raise CheckpointError("a block saved other tensors in its recomputation than at first")
        self.recomputed = dict(enumerate(saved))
        saved.clear()  # the graph that was just built holds `keep`, and so this list

    @contextmanager
    def _forward_state(self) -> Iterator[None]:
        """Restore the random state and autocast of the original forward."""
        with torch.random.fork_rng(self.gpus), torch.enable_grad(), torch.autocast(*self.autocast):
            torch.set_rng_state(self.random_states[0])
            for gpu, state in zip(self.gpus, self.random_states[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            yield
