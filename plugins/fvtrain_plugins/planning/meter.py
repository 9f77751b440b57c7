"""Counts FLOPs, copies and live memory by watching operators. It works on fake tensors."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fvtrain import local
from fvtrain.tensors import transfers

_aten, _DEVICE = torch.ops.aten, torch.ops.prim.device.default
_META = torch.device("meta")
# PyTorch counts its CPU attention as nothing, and a backward as 2.5 forwards where we take 2.
_ATTENTION = {
    _aten._scaled_dot_product_flash_attention_for_cpu: (0, 1),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 2),
}


def operator_flops(operator: Any, arguments: Any, named: Any, result: Any) -> int:
    if operator in _ATTENTION:
        first, passes = _ATTENTION[operator]
        query, key = arguments[first : first + 2]
        return int(4 * passes * query.numel() * key.shape[2])
    formula = flop_registry.get(operator)
    return int(formula(*arguments, **named, out_val=result)) if formula else 0


def run_operator(operator: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, int]:
    """Return the operator's result and FLOPs."""
    result = operator(*arguments, **named)
    return result, operator_flops(operator.overloadpacket, arguments, named, result)


class Meter(TorchDispatchMode):
    def __init__(self, execute: Callable[[Any, Any, dict[str, Any]], tuple[Any, int]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._execute, self._paused = execute, False
        self.flops = self.live = 0
        self.levels = [0]  # the live bytes after each growth. An index into it is a moment
        self._grown_at: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        self._watched: dict[int, object] = {}  # weak references, which report a storage's end
        self._on_host: set[int] = set()
        # Bytes that have crossed the bus: "overlapped" with the device's work, or "blocking" it.
        self.copied: Counter[str] = Counter()
        self.pinned = self.pinned_peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under a meter, and the guard is slow

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on this rank's part
        if function is _DEVICE:  # over half of all calls
            return args[0].fake_device
        result, flops = self._execute(function, args, kwargs or {})
        if self._paused:
            return result
        self.flops += flops
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            # `is_meta` may be one more trip through the dispatcher.
            if isinstance(tensor, Tensor) and tensor.device != _META:
                self.track(tensor.untyped_storage())
        return result

    def track(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            self._sizes[key] = 0
            self._watched[key] = weakref.ref(storage, partial(self._forget, key))
        size = 0 if key in self._on_host else storage.nbytes()
        if growth := size - self._sizes[key]:
            self.live += growth
            self._sizes[key] = size
        if growth > 0:
            self._grown_at[key] = self.mark()

    def exclude(self, tensors: Iterable[Tensor]) -> None:
        """Stop counting these tensors, which a real run keeps in host memory."""
        for tensor in tensors:
            storage = local(tensor).untyped_storage()
            self._on_host.add(id(storage))
            self.track(storage)

    def charge(self, flops: int, copied: Counter[str], rise: int) -> None:
        """Count work that was skipped, and that would have needed `rise` more bytes for a while."""
        self.flops += flops
        self.copied += copied
        self.levels.append(self.live + rise)

    def mark(self) -> int:
        """Return the present moment."""
        self.levels.append(self.live)
        return len(self.levels) - 1

    def peak_since(self, moment: int) -> int:
        return max(self.levels[moment:])

    def repeat_since(self, start: int) -> None:
        """Raise the levels since `start` to those of a repeat, which finds all that was left."""
        left = {at: self._sizes[key] for key, at in self._grown_at.items() if at > start}
        not_yet_made = sum(left.values())
        for moment in range(start, len(self.levels)):
            self.levels[moment] += not_yet_made
            not_yet_made -= left.get(moment, 0)  # the repeat makes it too, and at once adds it up

    @contextmanager
    def watching(self) -> Iterator["Meter"]:
        resize, start_transfer = torch.UntypedStorage.resize_, transfers.Transfer.__init__
        propagate = ShardingPropagator._propagate_tensor_meta_non_cached

        def tracked_resize(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP gathers and frees weights by resizing their storage, which is no operator."""
            resized = resize(storage, size)
            self.track(storage)
            return resized

        def untracked_propagate(*arguments: Any) -> Any:
            """DTensor finds a result's shape by trying the operator on whole, unsharded fakes."""
            with patch.object(self, "_paused", True):
                return propagate(*arguments)

        def metered_transfer(transfer: Any, targets: Any, sources: Any, device: Any) -> None:
            self.copied["overlapped"] += sum(source.nbytes for source in sources)
            start_transfer(transfer, targets, sources, device)

        with (
            patch.object(transfers, "pinned", self._pin),
            patch.object(transfers.Transfer, "__init__", metered_transfer),
            patch.object(torch.UntypedStorage, "resize_", tracked_resize),
            patch.object(ShardingPropagator, propagate.__name__, untracked_propagate),
            self,
        ):
            yield self

    def _pin(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A dry run's device is the CPU, so only this call tells host memory from the device's."""
        self._paused = True
        tensor = torch.empty(size, dtype=dtype)
        self._paused = False
        self.exclude([tensor])
        self._count_pinned(tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), self._count_pinned, -tensor.nbytes)
        return tensor

    def _count_pinned(self, growth: int) -> None:
        self.pinned += growth
        self.pinned_peak = max(self.pinned_peak, self.pinned)

    def _forget(self, key: int, _: object) -> None:
        del self._watched[key]
        self._grown_at.pop(key, None)
        self.live -= self._sizes.pop(key)
        self._on_host.discard(key)
