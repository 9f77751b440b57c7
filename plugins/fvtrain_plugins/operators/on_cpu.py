"""The operators for a CPU in fp32, in as few passes and calls as PyTorch's own kernels allow."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fvtrain_plugins.operators.plain import Operators

# PyTorch's attention starts two matrix products for each head of each sample. Up to this many
# heads × keys, it is cheaper to take all heads in one product, although most of it is zeros.
FEW_KEYS = 16
# gelu(x) = x·sigmoid(x·(LINEAR + CUBIC·x²)), as tanh takes three times as long as sigmoid.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


class OnCpu(Operators):
    name = "cpu"

    def modulate(self, x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        batch, tokens, width = x.shape
        # The kernel is faster with a weight and a bias than without.
        normed = torch.layer_norm(x, (width,), _filled(1.0, width), _filled(0.0, width), eps)
        groups = normed.view(batch, shift.shape[1], -1, width)
        return torch.addcmul(shift, groups, scale + _filled(1.0)).view(batch, tokens, width)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_rope(self, x: Tensor, weight: Tensor, rotation: Tensor | None, eps: float) -> Tensor:
        if torch.is_grad_enabled():
            return _rms_rope(x, weight, rotation, eps)
        return _turn_((x * _inverse_rms(x, eps)).mul_(weight), rotation)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        if gate.shape[1] == 1:
            return torch.addcmul(x, update, gate.squeeze(1))
        return super().add_gated(x, update, gate)

    def gelu(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _gelu(x)
        return _gelu_gate(x).mul_(x)

    def attend_to_text(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, keys, head_size = key.shape
        if heads * keys > FEW_KEYS:
            return super().attend_to_text(query, key, value)
        scores = torch.bmm(_block_diagonal(key, head_size**-0.5), query.mT)
        shares = scores.view(batch, heads, keys, -1).softmax(2).view_as(scores)
        return torch.bmm(shares.mT, _block_diagonal(value, 1.0))


@cache
def _filled(value: float, *shape: int) -> Tensor:
    """A Python number would be made into a tensor, and cast, at every call."""
    with torch.inference_mode(False):
        return torch.full(shape, value)


@cache
def _own_head(heads: int, value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.eye(heads).view(heads, 1, heads, 1) * value


def _block_diagonal(by_head: Tensor, factor: float) -> Tensor:
    """[B, heads × keys, width], in which each row is zero outside its own head's channels."""
    batch, heads, keys, head_size = by_head.shape
    spread = by_head.unsqueeze(3) * _own_head(heads, factor)
    return spread.reshape(batch, heads * keys, heads * head_size)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=2, keepdim=True)
    return torch.addcmul(_filled(eps), length, length, value=1 / x.shape[2]).rsqrt_()


def _turn_(x: Tensor, rotation: Tensor | None, back: bool = False) -> Tensor:
    if rotation is not None:
        angles = rotation.view(torch.complex64)
        pairs = x.view(torch.complex64).view(*x.shape[:2], -1, angles.shape[1])
        pairs.mul_((angles.conj() if back else angles).unsqueeze(1))
    return x


class _RmsRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rotation: Tensor | None, eps: float) -> Tensor:
        factor = _inverse_rms(x, eps)
        normed = x * factor
        ctx.rotation = rotation
        ctx.save_for_backward(normed, factor, weight)
        return _turn_(normed * weight, rotation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        normed, factor, weight = ctx.saved_tensors
        if ctx.rotation is not None:
            own = gradient.clone(memory_format=torch.contiguous_format)
            gradient = _turn_(own, ctx.rotation, back=True)
        products = gradient * normed
        along = (products @ weight).unsqueeze_(2)
        of_x = (gradient * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(factor)
        return of_x, products.sum((0, 1)), None, None


def _gelu_gate(x: Tensor) -> Tensor:
    return torch.addcmul(_filled(LINEAR), x, x, value=CUBIC).mul_(x).sigmoid_()


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = _gelu_gate(x)
        output = gate * x
        # The slope takes as much memory as `x` would, and leaves the backward one product.
        inner_slope = torch.addcmul(_filled(LINEAR), x, x, value=3 * CUBIC).mul_(output)
        ctx.save_for_backward(inner_slope.lerp_(_filled(1.0), gate))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        slope: Tensor = ctx.saved_tensors[0]
        return gradient * slope


_rms_rope: Callable[..., Tensor] = _RmsRope.apply
_gelu: Callable[[Tensor], Tensor] = _Gelu.apply
