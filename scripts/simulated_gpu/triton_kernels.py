"""Checks each Triton launch, and computes its result with PyTorch, from the kernel's own arguments.

Triton's interpreter would take minutes for one step. It runs the real kernels in other tests.
"""

from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from simulated_gpu.runtime import as_one_kernel

Arguments = SimpleNamespace
launches: Counter[str] = Counter()


def install() -> None:
    JITFunction.run = _launch


def _launch(kernel: Any, *positional: Any, grid: Any, warmup: bool, **named: Any) -> None:
    name, current = kernel.fn.__name__, torch.device("cuda", torch.cuda.current_device())
    arguments = dict(zip(kernel.arg_names, positional, strict=False)) | named
    for key, value in arguments.items():
        if isinstance(value, Tensor) and value.device != current:
            raise RuntimeError(
                f"Triton launches {name} on {current}, but {key} is on {value.device}"
            )
    launches[name] += 1
    with as_one_kernel():
        STAND_INS[name](Arguments(**arguments))


# A block's operators. Rows are [groups, rows of a group, width], and results are written in place.


def _rows(tensor: Tensor, per_group: int) -> Tensor:
    return tensor.view(-1, per_group, tensor.shape[-1]).float()


def _per_group(tensor: Tensor, stride: int, rows: Tensor) -> Tensor:
    return tensor.as_strided((len(rows), 1, rows.shape[2]), (stride, 0, 1)).float()


def _write(target: Tensor, values: Tensor) -> None:
    target.copy_(values.view(target.shape))


def _write_sums(sums: Tensor, *terms: Tensor) -> None:
    """The kernels leave a partial sum for each program. Here a group's first has it all."""
    sums.zero_()[:, 0] = torch.stack([term.sum(1) for term in terms], dim=1)


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(2, keepdim=True)


def _unit_rms(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    factor = (x.square().mean(2, keepdim=True) + eps).rsqrt()
    return x * factor, factor


def _through_unit_rms(gradient: Tensor, normed: Tensor, factor: Tensor) -> Tensor:
    return (gradient - normed * (gradient * normed).mean(2, keepdim=True)) * factor


def _rotated(x: Tensor, a: Arguments, backwards: bool = False) -> Tensor:
    if not a.HEAD:
        return x
    turn: Tensor = a.Rotation.view(torch.complex64)[:, None]
    pairs = x.view(torch.complex64).unflatten(2, (-1, a.HEAD // 2))
    turned: Tensor = pairs * (turn.conj_physical() if backwards else turn)
    return turned.flatten(2).view(torch.float32)


def _norm_forward(a: Arguments) -> None:
    normed, _ = _unit_rms(_centred(_rows(a.X, a.group_rows)), a.eps)
    shift, scale = (_per_group(tensor, a.stride, normed) for tensor in (a.Shift, a.Scale))
    _write(a.Output, normed * (a.offset + scale) + shift)


def _norm_backward(a: Arguments) -> None:
    normed, factor = _unit_rms(_centred(_rows(a.X, a.group_rows)), a.eps)
    gradient = _rows(a.Gradient, a.group_rows)
    of_normed = gradient * (a.offset + _per_group(a.Scale, a.stride, normed))
    _write(a.OfX, _centred(_through_unit_rms(of_normed, normed, factor)))
    _write_sums(a.Sums, gradient, gradient * normed)


def _rms_rope_forward(a: Arguments) -> None:
    normed, _ = _unit_rms(_rows(a.X, a.tokens), a.eps)
    _write(a.Output, _rotated(normed * a.Weight, a))


def _rms_rope_backward(a: Arguments) -> None:
    normed, factor = _unit_rms(_rows(a.X, a.tokens), a.eps)
    gradient = _rotated(_rows(a.Gradient, a.tokens), a, backwards=True)
    _write(a.OfX, _through_unit_rms(gradient * a.Weight, normed, factor))
    _write_sums(a.Sums, gradient * normed)


def _add_gated_forward(a: Arguments) -> None:
    x, update = (_rows(tensor, a.group_rows) for tensor in (a.X, a.Update))
    _write(a.Output, x + update * _per_group(a.Gate, a.stride, x))


def _add_gated_backward(a: Arguments) -> None:
    gradient, update = (_rows(tensor, a.group_rows) for tensor in (a.Gradient, a.Update))
    _write(a.OfUpdate, gradient * _per_group(a.Gate, a.stride, gradient))
    _write_sums(a.Sums, gradient * update)


# Sparse attention, as dense attention under a mask. Tensors are [B, heads, tiles × slots, D].


def _by_head(tiled: Tensor) -> Tensor:
    return tiled.transpose(1, 2).float()


def _gathered(raster: Tensor, a: Arguments, tiles: int) -> Tensor:
    return _by_head(raster[:, a.Tokens[:tiles].flatten()])


def _is_token(a: Arguments, tiles: int) -> Tensor:
    slots = torch.arange(a.Tokens.shape[1], device=a.Tokens.device)
    return torch.flatten(slots < a.Sizes[:tiles, None])


def _scatter(raster: Tensor, values: Tensor, a: Arguments) -> None:
    tiles = values.shape[2] // a.Tokens.shape[1]
    real = _is_token(a, tiles)
    raster[:, a.Tokens[:tiles].flatten()[real]] = values.transpose(1, 2)[:, real].type_as(raster)


def _logits(query: Tensor, key: Tensor, sees: Tensor, a: Arguments) -> Tensor:
    """`sees` is [B, heads, query tiles, key tiles]."""
    slots = a.Tokens.shape[1]
    mask = sees.repeat_interleave(slots, 2).repeat_interleave(slots, 3)
    logits: Tensor = query @ key.mT * a.scale
    return logits.where(mask & _is_token(a, len(a.Tokens)), -torch.inf)


def _chosen_logits(a: Arguments) -> Tensor:
    sees = a.Chosen.new_zeros(*a.Chosen.shape[:3], a.others, dtype=torch.bool)
    query = _gathered(a.Query, a, a.Chosen.shape[2])
    return _logits(query, _by_head(a.TiledKey), sees.scatter_(3, a.Chosen.long(), True), a)


def _weights(logits: Tensor, a: Arguments) -> Tensor:
    return torch.exp(logits - a.LogSums.flatten(2)[..., None])


def _of_logits(weights: Tensor, gradient: Tensor, value: Tensor, a: Arguments) -> Tensor:
    return torch.mul(weights * a.scale, gradient @ value.mT - a.Deltas.flatten(2)[..., None])


def _sparse_forward(a: Arguments) -> None:
    logits = _chosen_logits(a)
    _scatter(a.Output, logits.softmax(3) @ _by_head(a.TiledValue), a)
    _write(a.LogSums, logits.logsumexp(3).where(_is_token(a, a.Chosen.shape[2]), torch.inf))


def _query_gradient(a: Arguments) -> None:
    output, gradient = (_gathered(x, a, a.Chosen.shape[2]) for x in (a.Output, a.Gradient))
    _write(a.Deltas, (output * gradient).sum(3))
    of_logits = _of_logits(_weights(_chosen_logits(a), a), gradient, _by_head(a.TiledValue), a)
    _scatter(a.OfQuery, of_logits @ _by_head(a.TiledKey), a)


def _key_value_gradients(a: Arguments) -> None:
    tiles, places = len(a.Tokens), torch.arange(a.Choosers.shape[2], device=a.Choosers.device)
    key_tile = (places[:, None] >= a.Starts[:, :, None, 1:]).sum(3)
    sees = a.Choosers.new_zeros(*a.Choosers.shape[:2], a.others * tiles, dtype=torch.bool)
    sees = sees.scatter_(2, a.Choosers * tiles + key_tile, True).unflatten(2, (a.others, tiles))
    query, gradient = _by_head(a.TiledQuery), _by_head(a.TiledGradient)
    weights = _weights(_logits(query, _gathered(a.Key, a, tiles), sees, a), a)
    _scatter(a.OfValue, weights.mT @ gradient, a)
    _scatter(a.OfKey, _of_logits(weights, gradient, _gathered(a.Value, a, tiles), a).mT @ query, a)


STAND_INS: dict[str, Callable[[Arguments], None]] = {
    "norm_forward": _norm_forward,
    "norm_backward": _norm_backward,
    "rms_rope_forward": _rms_rope_forward,
    "rms_rope_backward": _rms_rope_backward,
    "add_gated_forward": _add_gated_forward,
    "add_gated_backward": _add_gated_backward,
    "forward": _sparse_forward,
    "query_gradient": _query_gradient,
    "key_value_gradients": _key_value_gradients,
}
