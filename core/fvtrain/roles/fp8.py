"""Frozen linear layers whose weights are stored in fp8, and widened for each product."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fvtrain.tensors.lazy import LazyTensor, Rows
from fvtrain.tensors.mapped_files import read_rows

FP8 = torch.float8_e4m3fn


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    """The codes that `scale` multiplies. The type has no infinity, so they are clamped first."""
    largest = torch.finfo(FP8).max
    return (values.float() / scale).clamp_(-largest, largest).to(FP8)


class Fp8Linear(nn.Linear):
    """Its weight is `codes` times a `scale` for each row."""

    codes: Tensor
    scale: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _widened(self.codes, self.scale)

    def forward(self, input: Tensor) -> Tensor:
        # The compiler cannot trace a function with a forward-mode derivative.
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return linear(input, self.weight, self.bias)
        product: Tensor = _Product.apply(input, self.codes, self.scale, self.bias)  # type: ignore[no-untyped-call]
        return product


def _widened(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.to(scale.dtype) * scale


class _Product(torch.autograd.Function):
    """Saves the codes, where autograd would keep a wide copy of each weight for the backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, _widened(codes, scale), bias)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs[1:3])
        context.save_for_forward(*inputs[1:3])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient @ _widened(*context.saved_tensors), None, None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: object) -> Tensor:
        return linear(tangent, _widened(*context.saved_tensors))


def store_in_fp8(
    layers: Mapping[str, nn.Linear], weights: Mapping[str, Tensor], compute: torch.dtype
) -> dict[str, Tensor]:
    """Turn `layers` into empty `Fp8Linear`s. Return `weights` with lazy codes and scales."""
    weights = dict(weights)
    for path, layer in layers.items():
        whole = weights.pop(f"{path}.weight")
        rounding = _Rounding(whole)
        del layer.weight
        layer.__class__ = Fp8Linear
        for name, shape, dtype in (
            ("codes", whole.shape, FP8),
            ("scale", (len(whole), 1), compute),
        ):
            empty = torch.empty(shape, dtype=dtype, device="meta")
            layer.register_parameter(name, nn.Parameter(empty, requires_grad=False))
            weights[f"{path}.{name}"] = LazyTensor(shape, dtype, partial(rounding.read, name))
    return weights


class _Rounding:
    """Rounds some rows of a weight once, for both their codes and their scales."""

    def __init__(self, whole: Tensor) -> None:
        self._whole = whole
        self._unread: dict[tuple[str, str], Tensor] = {}

    def read(self, part: str, rows: Rows) -> Tensor:
        if (part, str(rows)) not in self._unread:
            values = read_rows(self._whole, rows).float()
            scale = self._scale(values.abs().amax(1, keepdim=True), rows)
            self._unread = {
                ("codes", str(rows)): to_fp8(values, scale),
                ("scale", str(rows)): scale,
            }
        return self._unread.pop((part, str(rows)))

    def _scale(self, largest: Tensor, rows: Rows) -> Tensor:
        """A power of two scales exactly, so the codes are the same on any machine and layout."""
        if isinstance(self._whole, LazyTensor) and self._whole.fp8_scale is not None:
            scale = self._whole.fp8_scale.expand(len(self._whole), 1)[rows]  # keeps a file's codes
        else:
            exponent = torch.frexp(largest / torch.finfo(FP8).max).exponent
            scale = torch.ldexp(torch.ones_like(largest), exponent.clamp(min=-100))
        return scale.where(largest.isfinite(), torch.nan)  # for the check after loading
