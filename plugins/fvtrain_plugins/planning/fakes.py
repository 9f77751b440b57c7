"""Fake tensors, and a quick way to run operators on them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

_META = torch.device("meta")
_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device}
_PLAIN |= {torch.layout, torch.memory_format}


@contextmanager
def fake_tensors() -> Iterator[FakeTensorMode]:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors

    def swap_fakes(one: Tensor, other: Tensor) -> None:
        # `Module.to` swaps fake parameters, which the mode's own weak references would forbid.
        mode.fake_tensor_converter.tensor_memo.clear()
        swap(one, other)

    with mode, patch("torch.utils.swap_tensors", swap_fakes):
        yield mode


class _Output(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    view_of: int | None  # the input whose storage it shares
    in_place: bool  # the output is that input itself


class _IrregularError(Exception):
    """More than shapes and types decides this call's result."""


class Replay:
    """Asks the fake mode once for each kind of call, and builds the results of repeats itself.

    A step is the same few hundred calls over and over, and the mode's own cache is slow.
    """

    # It holds no tensors, so it serves all the dry runs of a process.
    _cache: ClassVar[dict[Hashable, tuple[type | None, list[_Output | None]]]] = {}

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._attributes: dict[torch.device, dict[str, Any]] = {}

    def __call__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        try:
            key = operator, _signature((args, *kwargs.items()), inputs)
        except _IrregularError:
            return operator(*args, **kwargs)
        if cached := self._cache.get(key):
            container, outputs = cached
            built = [self._build(output, inputs) if output else None for output in outputs]
            return container(built) if container else built[0]
        result = operator(*args, **kwargs)
        container = type(result) if isinstance(result, tuple | list) else None
        results = result if container else [result]
        if _is_repeatable(operator, inputs, results):
            self._cache[key] = container, [_output_of(tensor, inputs) for tensor in results]
        return result

    def _build(self, output: _Output, inputs: list[Tensor]) -> Tensor:
        size, stride, offset, dtype, device, view_of, in_place = output
        if view_of is not None and in_place:
            return inputs[view_of]
        with no_dispatch():
            meta = torch.empty_strided(size, stride, dtype=dtype, device=_META)
            if view_of is not None:
                meta.set_(inputs[view_of].untyped_storage(), offset, size, stride)
        # FakeTensor's constructor takes longer than all the rest, so copy what it has set before.
        if device not in self._attributes:
            self._attributes[device] = dict(vars(FakeTensor(self._mode, meta, device)))
        fake = Tensor._make_subclass(
            FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
        )
        vars(fake).update(self._attributes[device])
        return fake


def _signature(values: Any, inputs: list[Tensor]) -> tuple[Hashable, ...]:
    """Return all that a result's shape can depend on, and append the tensors to `inputs`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts += kind, value
        elif _is_regular(value):
            inputs.append(value)
            layout = value.shape, value.stride(), value.storage_offset()
            parts += layout, value.dtype, value.fake_device
        elif kind is list or kind is tuple:
            parts.append(_signature(value, inputs))
        else:
            raise _IrregularError
    return tuple(parts)


def _is_regular(value: Any) -> bool:
    return type(value) is FakeTensor and value.constant is None and not value.is_conj()


def _is_repeatable(operator: Any, inputs: list[Tensor], results: Any) -> bool:
    return (
        torch.Tag.inplace_view not in operator.tags  # it would reshape its input
        and all(result is None or _is_regular(result) for result in results)
        and all(sum(tensor is result for tensor in inputs) <= 1 for result in results)
    )


def _output_of(tensor: Tensor | None, inputs: list[Tensor]) -> _Output | None:
    if tensor is None:
        return None
    same = [index for index, other in enumerate(inputs) if other is tensor]
    storage = tensor.untyped_storage()
    shared = same or [n for n, other in enumerate(inputs) if other.untyped_storage() is storage]
    layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    return _Output(*layout, tensor.dtype, tensor.device, shared[0] if shared else None, bool(same))
