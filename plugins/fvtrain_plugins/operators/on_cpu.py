"""The operators for a CPU in fp32, in as few passes and calls as PyTorch's own kernels allow."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fvtrain import UsageError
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
        if shift.shape[1] > 1:
            return super().modulate(x, shift, scale, eps)
        width = x.shape[2]
        # The kernel is faster with a weight and a bias than without.
        normed = torch.layer_norm(x, (width,), _filled(1.0, width), _filled(0.0, width), eps)
        return torch.addcmul(shift, normed, scale + _filled(1.0))

    def angles(self, rotation: Tensor, heads: int) -> Tensor:
        """Complex, and for all heads, as a loop over one head's few pairs is not vectorised."""
        return rotation.repeat(1, heads)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_rope(self, x: Tensor, weight: Tensor, angles: Tensor | None, eps: float) -> Tensor:
        if torch.is_grad_enabled():
            return _rms_rope(x, weight, angles, eps)
        return _rotate_((x * _inverse_rms(x, eps)).mul_(weight), angles)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        if gate.shape[1] == 1:
            return torch.addcmul(x, update, gate)
        return super().add_gated(x, update, gate)

    def gelu(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _gelu(x)
        return _gelu_gate(x).mul_(x)

    def text_keys(self, key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        """If they are few, [B, heads × keys, width], with zeros outside each row's own head."""
        _, keys, width = key.shape
        if heads * keys > FEW_KEYS:
            return super().text_keys(key, value, heads)
        scaled = _head_mask(heads, width, (width // heads) ** -0.5)
        key, value = key[:, None] * scaled, value[:, None] * _head_mask(heads, width, 1.0)
        return key.flatten(1, 2), value.flatten(1, 2)

    def attend_to_text(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        if key.ndim == 4:
            return super().attend_to_text(query, key, value, heads)
        scores = torch.bmm(key, query.mT)
        shares = scores.view(len(key), heads, key.shape[1] // heads, -1).softmax(2)
        return torch.bmm(shares.view_as(scores).mT, value)


@cache
def _filled(value: float, *shape: int) -> Tensor:
    """A Python number would be made into a tensor, and cast, at every call."""
    with torch.inference_mode(False):
        return torch.full(shape, value)


@cache
def _head_mask(heads: int, width: int, value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.eye(heads).repeat_interleave(width // heads, dim=1)[:, None] * value


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=2, keepdim=True)
    return torch.addcmul(_filled(eps), length, length, value=1 / x.shape[2]).rsqrt_()


def _rotate_(x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is not None:
        x.view(torch.complex64).mul_(angles)
    return x


def _refuse_second_derivatives() -> None:
    """The tensors that these backwards read have no graph, so second derivatives would be wrong."""
    if torch.is_grad_enabled():
        raise UsageError(
            "create_graph needs the plain operators: call the model inside "
            "sdpa_kernel(SDPBackend.MATH)"
        )


class _RmsRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, angles: Tensor | None, eps: float) -> Tensor:
        factor = _inverse_rms(x, eps)
        normed = x * factor
        ctx.angles = angles
        ctx.save_for_backward(normed, factor, weight)
        return _rotate_(normed * weight, angles)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        normed, factor, weight = ctx.saved_tensors
        if ctx.angles is not None:
            pairs = gradient.contiguous().view(torch.complex64)
            gradient = (pairs * ctx.angles.conj_physical()).view(torch.float32)
        products = gradient * normed
        along = (products @ weight).unsqueeze_(2)
        d_x = (gradient * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(factor)
        return d_x, products.sum((0, 1)), None, None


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
        _refuse_second_derivatives()
        slope: Tensor = ctx.saved_tensors[0]
        return gradient * slope


_rms_rope: Callable[..., Tensor] = _RmsRope.apply
_gelu: Callable[[Tensor], Tensor] = _Gelu.apply
