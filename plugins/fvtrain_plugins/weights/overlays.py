"""What a file lays over a model: low-rank factors, differences, or tensors that replace others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain.errors import listed
from fvtrain.tensors.lazy import LazyTensor
from fvtrain.tensors.mapped_files import read_rows


class Factors(NamedTuple):
    """A layer's weight changes by scale · up · down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass
class Overlay:
    """Each dict is keyed by the name of the model's tensor that it changes."""

    source: str
    factors: dict[str, Factors] = field(default_factory=dict)
    differences: dict[str, Tensor] = field(default_factory=dict)
    replacements: dict[str, Tensor] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # the file's keys that have no place

    @property
    def is_adapter(self) -> bool:
        return bool(self.factors or self.differences)

    def __str__(self) -> str:
        scales = sorted({factors.scale for factors in self.factors.values()})
        if not scales:
            return self.source
        span = f"{scales[0]:g}"
        if len(scales) > 1:
            span += f" to {scales[-1]:g}"
        return f"{self.source} (alpha / rank = {span})"

    def applied(self, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Merge this overlay into `base`. Each tensor is computed when it is read."""
        weights = {**base, **self.replacements}
        self.check(weights)
        for name in self.factors.keys() | self.differences.keys():
            read = partial(
                _merged, weights[name], self.factors.get(name), self.differences.get(name)
            )
            weights[name] = LazyTensor(weights[name].shape, torch.float32, read)
        return weights

    def check(self, weights: Mapping[str, Tensor]) -> None:
        misfits = [
            f"{name} is {list(weights[name].shape)}, but its factors are {list(up.shape)} and "
            f"{list(down.shape)}"
            for name, (down, up, _) in self.factors.items()
            if not _factors_fit(down, up, weights[name])
        ]
        misfits += [
            f"{name} is {list(weights[name].shape)}, but its difference is {list(change.shape)}"
            for name, change in self.differences.items()
            if change.shape != weights[name].shape
        ]
        if misfits:
            raise UsageError(f"{self.source} is for another model: {listed(misfits, 3)}")


def with_overlays(weights: Mapping[str, Tensor], overlays: Sequence[Overlay]) -> dict[str, Tensor]:
    for overlay in overlays:
        weights = overlay.applied(weights)
    return dict(weights)


def _factors_fit(down: Tensor, up: Tensor, weight: Tensor) -> bool:
    outputs, rank, inputs = len(up), len(down), down.shape[1]
    return outputs == len(weight) and up.shape[1] == rank and outputs * inputs == weight.numel()


def _merged(base: Tensor, factors: Factors | None, difference: Tensor | None, rows: Any) -> Tensor:
    # In float64, so that the result depends neither on the machine nor on the sharding.
    weight = read_rows(base, rows).double()
    if factors:
        change = read_rows(factors.up, rows).double() @ read_rows(factors.down, ...).double()
        weight = weight + factors.scale * change.view_as(weight)
    if difference is not None:
        weight = weight + read_rows(difference, rows).double()
    return weight.float()
