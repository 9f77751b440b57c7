"""Keeps the blocks' frozen weights on the host, and copies each block's over just before its use.

FSDP's offload would take the adapters along, and on one GPU it does not prefetch.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fvtrain.roles.fp8 import FP8
from fvtrain.tensors.transfers import Transfer, pinned_like


class _Slot(NamedTuple):
    owner: nn.Module
    name: str

    def set(self, value: Tensor | None) -> None:
        self.owner._parameters[self.name] = value  # type: ignore[assignment]


class _Upload(NamedTuple):
    block: int
    weights: list[Tensor]
    transfer: Transfer


class BlockStream:
    """The device holds two blocks: the one that runs, and the one that arrives meanwhile.

    A block sees its copies only during its forward. They are new tensors each time, so whatever
    autograd saves of them stays valid, and they are freed with it.
    """

    def __init__(self, blocks: Sequence[nn.Module], exact: Sequence[nn.Module]) -> None:
        """Take the frozen weights out of `blocks`, so that they are neither sharded nor moved."""
        staying = {parameter for part in exact for parameter in part.parameters()}
        self._slots: list[list[_Slot]] = []
        self._weights: list[list[Tensor]] = []
        self._ahead: _Upload | None = None
        for index, block in enumerate(blocks):
            frozen: dict[_Slot, Tensor] = {
                _Slot(owner, name): parameter
                for owner in block.modules()
                for name, parameter in owner.named_parameters(recurse=False)
                if not parameter.requires_grad and parameter not in staying
            }
            self._slots.append(list(frozen))
            self._weights.append(list(frozen.values()))
            for slot in frozen:
                slot.set(None)
            if frozen:
                block.register_forward_pre_hook(partial(self._enter, index))
                block.register_forward_hook(partial(self._leave, index), always_call=True)

    @property
    def weights(self) -> list[Tensor]:
        return [weight for block in self._weights for weight in block]

    def put_on_host(self, model: nn.Module, device: torch.device, compute: torch.dtype) -> None:
        """Give the blocks their weights back, empty and in host memory."""
        self._device, self._compute = device, compute
        packed = iter(pinned_like(self.weights, device))
        for index, slots in enumerate(self._slots):
            self._weights[index] = [nn.Parameter(next(packed), requires_grad=False) for _ in slots]
            self._leave(index)
        model.register_forward_hook(self._drop_ahead, always_call=True)

    def _enter(self, index: int, *_: Any) -> None:
        if self._ahead and self._ahead.block != index:
            self._drop_ahead()
        upload = self._ahead or self._upload(index)
        assert upload is not None
        # A backward pass recomputes the blocks from the last to the first.
        is_backward = torch._C._current_graph_task_id() != -1
        self._ahead = self._upload(index - 1 if is_backward else index + 1)
        upload.transfer.finish()
        for slot, weight in zip(self._slots[index], upload.weights, strict=True):
            is_cast = weight.is_floating_point() and weight.dtype != FP8
            slot.set(weight.to(self._compute) if is_cast else weight)

    def _leave(self, index: int, *_: Any) -> None:
        for slot, weight in zip(self._slots[index], self._weights[index], strict=True):
            slot.set(weight)

    def _drop_ahead(self, *_: Any) -> None:
        self._ahead = None

    def _upload(self, index: int) -> _Upload | None:
        if index not in range(len(self._weights)) or not self._weights[index]:
            return None
        sources = self._weights[index]
        weights = [torch.empty_like(weight, device=self._device) for weight in sources]
        return _Upload(index, weights, Transfer(weights, sources, self._device))
