"""The Triton kernels as PyTorch operators, which `plan`, checkpointing and compiling understand."""

from collections.abc import Callable
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, nn

from fvtrain_plugins.operators import launch
from fvtrain_plugins.operators.plain import Operators

MAX_WIDTH = 8192  # a program holds a whole row


class Fused(Operators):
    name = "triton"

    def modulate(self, x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        return _forward("norm", x, shift, scale, 1.0, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return _forward("norm", x, bias, weight, 0.0, eps)

    def rms_rope(self, x: Tensor, weight: Tensor, angles: Tensor | None, eps: float) -> Tensor:
        return _forward("rms_rope", x, weight, angles, eps)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        return _forward("add_gated", x, update, gate)

    def linear_gelu(self, layer: nn.Module, x: Tensor) -> Tensor:
        """cuBLAS can apply the GELU as it writes the product, but that has no backward."""
        is_direct = x.is_cuda and not (torch.is_grad_enabled() or _is_traced(x))
        if not (is_direct and _is_bare(layer) and x.dtype == layer.weight.dtype == torch.bfloat16):
            return super().linear_gelu(layer, x)
        rows = torch._addmm_activation(layer.bias, x.flatten(0, 1), layer.weight.T, use_gelu=True)
        return rows.view(*x.shape[:2], layer.out_features)


def _is_bare(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether the layer is a plain Linear with no hooks, so its weights may be read directly."""
    is_watched = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is nn.Linear and layer.bias is not None and not is_watched


def _is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta


def _forward(name: str, x: Tensor, *rest: Tensor | float | None) -> Tensor:
    if torch.is_grad_enabled() and not _is_traced(x):
        return _WITH_GRADIENT[name](x, *rest)
    return cast(Tensor, _call(name, x, *rest))


def _call(name: str, x: Tensor, *rest: Tensor | float | None) -> Any:
    """A short chunk waits for the host, so the dispatcher is left out where it has no work."""
    if _is_traced(x) or torch.is_grad_enabled():
        return getattr(torch.ops.fvtrain, name).default(x, *rest)
    return getattr(launch, name)(x, *rest)


@torch.library.custom_op("fvtrain::norm", mutates_args=())
def norm(x: Tensor, shift: Tensor, scale: Tensor, offset: float, eps: float) -> Tensor:
    """layer_norm(x)·(offset + scale) + shift"""
    return launch.norm(x, shift, scale, offset, eps)


@torch.library.custom_op("fvtrain::norm_backward", mutates_args=())
def norm_backward(
    x: Tensor, scale: Tensor, gradient: Tensor, offset: float, eps: float
) -> tuple[Tensor, Tensor]:
    return launch.norm_backward(x, scale, gradient, offset, eps)


@torch.library.custom_op("fvtrain::rms_rope", mutates_args=())
def rms_rope(x: Tensor, weight: Tensor, angles: Tensor | None, eps: float) -> Tensor:
    return launch.rms_rope(x, weight, angles, eps)


@torch.library.custom_op("fvtrain::rms_rope_backward", mutates_args=())
def rms_rope_backward(
    x: Tensor, weight: Tensor, angles: Tensor | None, gradient: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return launch.rms_rope_backward(x, weight, angles, gradient, eps)


@torch.library.custom_op("fvtrain::add_gated", mutates_args=())
def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return launch.add_gated(x, update, gate)


@torch.library.custom_op("fvtrain::add_gated_backward", mutates_args=())
def add_gated_backward(update: Tensor, gate: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return launch.add_gated_backward(update, gate, gradient)


def _like_the_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _with_sums(x: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*shape, x.shape[2]), dtype=torch.float32)


def _groups(parameter: Tensor) -> int:
    return parameter.numel() // parameter.shape[-1]


norm.register_fake(_like_the_first)
rms_rope.register_fake(_like_the_first)
add_gated.register_fake(_like_the_first)
norm_backward.register_fake(lambda x, scale, *_: _with_sums(x, _groups(scale), 2))
rms_rope_backward.register_fake(lambda x, *_: _with_sums(x))
add_gated_backward.register_fake(lambda update, gate, _: _with_sums(update, _groups(gate)))


def _keep_for_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, scale, ctx.offset, ctx.eps = inputs
    ctx.save_for_backward(x, scale)


def _differentiate_norm(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, scale = ctx.saved_tensors
    d_x, sums = _call("norm_backward", x, scale, gradient, ctx.offset, ctx.eps)
    d_shift, d_scale = (part.reshape(scale.shape) for part in sums.to(scale.dtype).unbind(1))
    return d_x, d_shift, d_scale, None, None


def _keep_for_rms_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _differentiate_rms_rope(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, angles = ctx.saved_tensors
    d_x, d_weight = _call("rms_rope_backward", x, weight, angles, gradient, ctx.eps)
    return d_x, d_weight.to(weight.dtype), None, None


def _keep_for_add_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _differentiate_add_gated(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
    update, gate = ctx.saved_tensors
    d_update, d_gate = _call("add_gated_backward", update, gate, gradient)
    return gradient, d_update, d_gate.to(gate.dtype).view(gate.shape)


def _with_gradient(
    name: str, operator: Any, keep: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Register the operator's backward, and return an autograd function that is quicker to call."""
    operator.register_autograd(differentiate, setup_context=keep)

    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output: Tensor = getattr(launch, name)(*inputs)
        keep(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    return cast(Callable[..., Tensor], function.apply)


_WITH_GRADIENT = {
    name: _with_gradient(name, *parts)
    for name, parts in {
        "norm": (norm, _keep_for_norm, _differentiate_norm),
        "rms_rope": (rms_rope, _keep_for_rms_rope, _differentiate_rms_rope),
        "add_gated": (add_gated, _keep_for_add_gated, _differentiate_add_gated),
    }.items()
}
