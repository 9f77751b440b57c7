"""Fake tensors, and a quick way to run operators on them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.profiler import record_function
from torch.utils._mode_utils import no_dispatch

from fvtrain_plugins.planning.meter import run_operator

_META = torch.device("meta")
_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device}
_PLAIN |= {torch.layout, torch.memory_format}


@contextmanager
def fake_tensors() -> Iterator[FakeTensorMode]:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # `Replay` asks it nothing twice
    swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors

    def swap_fakes(one: Tensor, other: Tensor) -> None:
        # `Module.to` swaps fake parameters, which the mode's own weak references would forbid.
        mode.fake_tensor_converter.tensor_memo.clear()
        swap(one, other)

    with (
        mode,
        patch("torch.utils.swap_tensors", swap_fakes),
        # FSDP labels all that it does for the profiler, with operators that cannot be replayed.
        patch.object(record_function, "__enter__", lambda self: self),
        patch.object(record_function, "__exit__", lambda self, *error: None),
    ):
        yield mode


class _Output(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    view_of: int | None  # the input whose storage it shares
    in_place: bool  # the output is that input itself


class _Result(NamedTuple):
    container: type | None
    outputs: list[_Output | None]
    flops: int


class _IrregularError(Exception):
    """More than shapes and types decides this call's result."""


class Replay:
    """Asks the fake mode once for each kind of call, and builds the results of repeats itself.

    A step is the same few hundred calls over and over, and the mode's own cache is slow.
    """

    # It holds no tensors, so it serves all the dry runs of a process.
    _cache: ClassVar[dict[Hashable, _Result]] = {}

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._attributes: dict[torch.device, dict[str, Any]] = {}

    def __call__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
        """Return what `run_operator` would."""
        inputs: list[Tensor] = []
        parts: list[Hashable] = [id(operator)]  # its own hash is slow
        try:
            _describe((*args, *kwargs.items()) if kwargs else args, parts, inputs)
        except _IrregularError:
            return run_operator(operator, args, kwargs)
        key = tuple(parts)
        if cached := self._cache.get(key):
            container, outputs, flops = cached
            if container is None:
                return self._build(outputs[0], inputs), flops
            return container([self._build(output, inputs) for output in outputs]), flops
        result, flops = run_operator(operator, args, kwargs)
        container = type(result) if isinstance(result, tuple | list) else None
        results = result if container else [result]
        if _is_repeatable(operator, inputs, results):
            outputs = [_output_of(tensor, inputs) for tensor in results]
            self._cache[key] = _Result(container, outputs, flops)
        return result, flops

    def _build(self, output: _Output | None, inputs: list[Tensor]) -> Tensor | None:
        if output is None:
            return None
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
        fake.__dict__ = self._attributes[device].copy()
        return fake


def _describe(values: Any, parts: list[Any], inputs: list[Tensor]) -> None:
    """Append all that a result's shape can depend on to `parts`, and the tensors to `inputs`."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts += kind, value
        elif kind is torch.Generator:
            parts.append(kind)
        elif kind is list or kind is tuple:
            parts += list, len(value)
            _describe(value, parts, inputs)
        elif _is_regular(value):
            inputs.append(value)
            parts += value.shape, value.stride(), value.storage_offset()
            parts += value.dtype, value.fake_device
        else:
            raise _IrregularError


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
    layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return _Output(*layout, tensor.dtype, tensor.device, shared[0] if shared else None, bool(same))
