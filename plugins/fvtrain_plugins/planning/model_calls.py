"""Measures each distinct model call without gradient once, as a rollout repeats most of them.

A repeat gets new tensors like the first call's, makes the same changes to its arguments'
attributes (a KV cache's, say), and is charged the same FLOPs and peak. So a model must depend only
on its arguments, weights and hooks, and change nothing else, as this package's models do.
"""

import io
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fvtrain_plugins.planning.meter import Meter

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)  # such as a closure


class _Record(NamedTuple):
    effects: bytes  # the result, and the arguments' attributes afterwards
    flops: int
    copied: Counter[str]
    rise: int  # the peak's bytes above those that were live at the start


def skip_repeated_calls(models: Iterable[nn.Module], meter: Meter) -> None:
    for model in set(models):
        # As `Module.compile` does, this takes the place of the forward with all its hooks.
        model._compiled_call_impl = _RecordedModel(model, meter)


class _RecordedModel:
    def __init__(self, model: nn.Module, meter: Meter) -> None:
        self._model, self._modules, self._meter = model, list(model.modules()), meter
        self._records: dict[Hashable, _Record] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, meter = partial(self._model._call_impl, *args, **kwargs), self._meter
        if torch.is_grad_enabled():
            return call()
        try:
            arguments = _Arguments(self._model, args, kwargs)
        except _UNPICKLABLE:
            return call()
        key = arguments.description, self._state()
        if record := self._records.get(key):
            meter.charge(record.flops, record.copied, record.rise)
            return arguments.apply(record.effects)

        live, flops, start = meter.live, meter.flops, meter.mark()
        copied = meter.copied.copy()
        result = call()
        effects, new_bytes = arguments.effects(result)
        # Otherwise the call has kept or freed something else, such as gathered weights.
        if effects and meter.live - live == new_bytes:
            rise = meter.peak_since(start) - live
            self._records[key] = _Record(effects, meter.flops - flops, meter.copied - copied, rise)
        return result

    def _state(self) -> Hashable:
        """Return what a call depends on besides its arguments."""
        state: list[Hashable] = [
            torch.is_autocast_enabled("cpu"),
            torch.backends.cuda.flash_sdp_enabled(),
        ]
        for module in self._modules:
            state += module.training, *module._forward_pre_hooks, *module._forward_hooks
            # FSDP puts other parameters in place while it keeps a model gathered.
            state += map(id, module._parameters.values())
        return tuple(state)


class _Arguments:
    """A call's arguments. Pickle walks them, and sees only the layout of each tensor."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves: list[weakref.ref[Any]] = []  # weak, or the call could not free them
        self._numbers: dict[int, int] = {}  # by the id of a leaf, or of a tensor's storage
        values = (*args, *kwargs.values())
        self._objects = [v for v in values if hasattr(v, "__dict__") and not _is_leaf(v)]
        self.description = _dumps((model, args, kwargs), self._describe)

    def _describe(self, leaf: Any) -> Hashable:
        number = self._numbers.setdefault(id(leaf), len(self._leaves))
        self._leaves.append(weakref.ref(leaf))
        if isinstance(leaf, Tensor):
            storage = self._numbers.setdefault(id(leaf.untyped_storage()), number)
            return number, storage, _layout(leaf)
        if isinstance(leaf, MethodType):  # such as VSA's pattern, which has a sparsity
            settings = [v for v in vars(leaf.__self__).values() if isinstance(v, int | float | str)]
            return id(leaf.__self__), leaf.__name__, *settings
        return id(leaf)

    def effects(self, result: object) -> tuple[bytes | None, int]:
        """Return what the call has done, if that can be repeated, and its new tensors' bytes."""
        new: dict[int, int] = {}

        def locate(leaf: Any) -> Hashable:
            """Return a leaf or storage's number, a new storage's bytes, and a tensor's layout."""
            if id(leaf) in self._numbers:
                return self._numbers[id(leaf)], None, None
            storage = leaf.untyped_storage()
            if (number := self._numbers.get(id(storage))) is not None:
                return number, None, _layout(leaf)
            new[id(storage)] = storage.nbytes()
            return id(storage), storage.nbytes(), _layout(leaf)

        if any(leaf() is None for leaf in self._leaves):  # its id may now be another's
            return None, 0
        try:
            return _dumps((result, [*map(vars, self._objects)]), locate), sum(new.values())
        except _UNPICKLABLE:
            return None, 0

    def apply(self, effects: bytes) -> Any:
        """Change the arguments as an earlier call did, and return a result like its."""
        bases: dict[int, Any] = {number: leaf() for number, leaf in enumerate(self._leaves)}

        def build(place: Any) -> Any:
            number, new_bytes, layout = place
            if layout is None:
                return bases[number]
            dtype, *geometry = layout
            if number not in bases:
                bases[number] = torch.empty(new_bytes, dtype=torch.uint8)
            base = bases[number] if bases[number].dtype == dtype else bases[number].view(dtype)
            return base.as_strided(*geometry).detach()

        result, attributes = _Unpickler(effects, build).load()
        for argument, values in zip(self._objects, attributes, strict=True):
            vars(argument).update(values)
        return result


def _is_leaf(value: object) -> bool:
    return isinstance(value, (Tensor, nn.Module, MethodType))


def _layout(tensor: Tensor) -> tuple[Hashable, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _dumps(value: object, name_leaf: Callable[[Any], Hashable]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, name_leaf).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, name_leaf: Callable[[Any], Hashable]) -> None:
        super().__init__(file)
        self._name_leaf = name_leaf

    def persistent_id(self, value: object) -> Hashable:
        return self._name_leaf(value) if _is_leaf(value) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, build_leaf: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._build_leaf = build_leaf

    def persistent_load(self, place: object) -> Any:
        return self._build_leaf(place)
