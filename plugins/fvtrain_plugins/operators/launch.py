"""Prepares the kernels' inputs and launches them. It never waits for them.

`shift`, `scale` and `gate` are [B, groups, width], or [width] for one group of all the rows.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

ROWS = 16  # of a backward program: enough programs to fill a GPU, and few sums to write


def settings(width: int) -> dict[str, int]:
    """On an H100, 4 warps are faster than 8 or 16 at both of Wan's widths."""
    block = 2 ** math.ceil(math.log2(width))
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(4, max(1, block // 256))}


def norm(x: Tensor, shift: Tensor, scale: Tensor, offset: float, eps: float) -> Tensor:
    x, shift, scale = x.contiguous(), _by_group(shift), _by_group(scale)
    if shift.stride(0) != scale.stride(0):
        shift, scale = shift.clone(), scale.clone()
    output, rows = torch.empty_like(x), _rows(x)
    arguments = (x, shift, scale, output, offset, eps, rows // len(scale))
    _launch("norm_forward", rows, arguments, stride=_stride(scale))
    return output


def norm_backward(
    x: Tensor, scale: Tensor, gradient: Tensor, offset: float, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and those of shift and scale as [groups, 2, width]."""
    x, scale = x.contiguous(), _by_group(scale)
    d_x, group_rows = torch.empty_like(x), _rows(x) // len(scale)
    sums = _sums(x, len(scale), 2)
    arguments = (x, scale, gradient.contiguous(), d_x, sums, offset, eps, group_rows)
    _launch("norm_backward", _programs(sums), arguments, stride=_stride(scale), ROWS=ROWS)
    return d_x, sums.sum(1)


def rms_rope(x: Tensor, weight: Tensor, rotation: Tensor | None, eps: float) -> Tensor:
    x = x.contiguous()
    output, (angles, head_size) = torch.empty_like(x), _angles(rotation, weight)
    arguments = (x, weight.contiguous(), angles, output, eps, x.shape[1])
    _launch("rms_rope_forward", _rows(x), arguments, HEAD=head_size)
    return output


def rms_rope_backward(
    x: Tensor, weight: Tensor, rotation: Tensor | None, gradient: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    d_x, sums = torch.empty_like(x), _sums(x, len(x), 1)
    angles, head_size = _angles(rotation, weight)
    arguments = (x, weight.contiguous(), angles, gradient.contiguous(), d_x, sums, eps, x.shape[1])
    _launch("rms_rope_backward", _programs(sums), arguments, HEAD=head_size, ROWS=ROWS)
    return d_x, sums.sum((0, 1, 2))


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    x, gate = x.contiguous(), _by_group(gate)
    output, rows = torch.empty_like(x), _rows(x)
    arguments = (x, update.contiguous(), gate, output, rows // len(gate))
    _launch("add_gated_forward", rows, arguments, stride=_stride(gate))
    return output


def add_gated_backward(update: Tensor, gate: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `update`, and the gate's as [groups, width]."""
    update, gate = update.contiguous(), _by_group(gate)
    d_update, sums = torch.empty_like(update), _sums(update, len(gate), 1)
    arguments = (update, gate, gradient.contiguous(), d_update, sums, _rows(update) // len(gate))
    _launch("add_gated_backward", _programs(sums), arguments, stride=_stride(gate), ROWS=ROWS)
    return d_update, sums.sum((1, 2))


def _rows(x: Tensor) -> int:
    return x.shape[0] * x.shape[1]


def _by_group(parameter: Tensor) -> Tensor:
    """[groups, width]. A slice of a block's table of modulations is not copied."""
    rows = parameter.reshape(-1, parameter.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _stride(by_group: Tensor) -> int:
    return by_group.stride(0) if len(by_group) > 1 else 0


def _angles(rotation: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    if rotation is None:
        return stand_in, 0
    return rotation.contiguous(), rotation.shape[1]


def _sums(x: Tensor, groups: int, parameters: int) -> Tensor:
    pieces = math.ceil(_rows(x) // groups / ROWS)
    return x.new_empty((groups, pieces, parameters, x.shape[2]), dtype=torch.float32)


def _programs(sums: Tensor) -> int:
    return sums.shape[0] * sums.shape[1]


def _launch(
    name: str, programs: int, arguments: tuple[Tensor | float, ...], **constants: int
) -> None:
    first = arguments[0]
    assert isinstance(first, Tensor)
    kernel, fixed = _kernel(name, first.shape[2])
    if programs:  # a rank may own no token of a very short chunk
        kernel[(programs,)](*arguments, **constants, **fixed)


@cache
def _kernel(name: str, width: int) -> tuple[Any, dict[str, int]]:
    import triton  # late, as macOS has none, and `plan` runs there too

    from fvtrain_plugins.operators import kernels

    return getattr(kernels, name), settings(width) | {"WIDEN": triton.knobs.runtime.interpret}
