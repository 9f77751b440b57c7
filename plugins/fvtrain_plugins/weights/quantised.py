"""Turns fp8 weights, with their scales, back into the values that they stand for."""

from typing import Any

import torch
from torch import Tensor

from fvtrain import LazyTensor, UsageError, listed, read_rows

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")  # all of them multiply
# These say how to run a layer in fp8, and nothing about its weights.
FOR_FP8_PRODUCTS = ("scale_input", "input_scale", "comfy_quant", "scaled_fp8")


def dequantised(tensors: dict[str, Tensor], source: str) -> dict[str, Tensor]:
    # By layer. A layer's name keeps its last dot.
    weights = {n.removesuffix("weight"): t for n, t in tensors.items() if n.endswith(".weight")}
    if packed := [f"{n}weight is {t.dtype}" for n, t in weights.items() if _is_packed(t)]:
        raise UsageError(f"{source}: of quantised weights, only fp8 is read: {listed(packed)}")
    fp8_layers = {layer for layer, weight in weights.items() if weight.dtype in FP8}
    scales = {
        layer: layer + name for layer in weights for name in SCALES if layer + name in tensors
    }
    if not fp8_layers and not scales:
        return tensors
    if scales and (bare := sorted(f"{layer}weight" for layer in fp8_layers - scales.keys())):
        raise UsageError(f"{source}: other fp8 weights have a scale, but not {listed(bare)}")
    return _with_scales_applied(tensors, fp8_layers, scales, source)


def _with_scales_applied(
    tensors: dict[str, Tensor], fp8_layers: set[str], scales: dict[str, str], source: str
) -> dict[str, Tensor]:
    """`scales` holds the name of each layer's scale."""
    scale_names = set(scales.values())
    result = {}
    unknown = []
    for name, tensor in tensors.items():
        last = name.rpartition(".")[2]
        layer = name.removesuffix(last)
        if name in scale_names or last in FOR_FP8_PRODUCTS:
            continue
        if last == "weight" and layer in scales:
            result[name] = _scaled(tensor, tensors[scales[layer]], f"{source}: {name}")
        elif layer in fp8_layers and last not in ("weight", "bias"):
            unknown.append(name)
        elif tensor.dtype in FP8:
            result[name] = _scaled(tensor, torch.ones(()), name)
        else:
            result[name] = tensor
    if unknown:
        raise UsageError(
            f"{source}: its fp8 weights are scaled in an unknown way: {listed(unknown)}"
        )
    return result


def _is_packed(weight: Tensor) -> bool:
    return not weight.is_floating_point() or (weight.itemsize == 1 and weight.dtype not in FP8)


def _scaled(weight: Tensor, scale: Tensor, subject: str) -> Tensor:
    """`scale` is one number, one for each row, or one for each equal piece of each row."""
    if scale.numel() == 1:
        return LazyTensor(
            weight.shape,
            torch.float32,
            lambda rows: read_rows(weight, rows).float() * scale.float().sum(),
        )
    if len(scale) != len(weight) or weight.numel() % scale.numel():
        shapes = f"{list(scale.shape)} does not fit its shape {list(weight.shape)}"
        raise UsageError(f"{subject}: a scale of shape {shapes}")
    by_piece = scale.float().reshape(len(scale), -1, 1)

    def read(rows: Any) -> Tensor:
        values = read_rows(weight, rows).float()
        pieces: Tensor = values.flatten(1).unflatten(1, (by_piece.shape[1], -1))
        return (pieces * by_piece[rows]).view_as(values)

    return LazyTensor(weight.shape, torch.float32, read)
