"""Turns fp8 weights, with their scales, back into the values that they stand for."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain.errors import listed
from fvtrain.tensors.lazy import LazyTensor, Rows
from fvtrain.tensors.mapped_files import read_rows
from fvtrain_plugins.weights.rules import RULES

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")  # all of them multiply
# These say how to run a layer in fp8, and nothing about its weights.
FOR_FP8_PRODUCTS = ("scale_input", "input_scale", "comfy_quant", "scaled_fp8")
# The formats that ComfyUI names, and whose values are the weight times its scales.
MXFP8 = "mxfp8"
FORMATS = {MXFP8, *(f"float8_{fp8}{by}" for fp8 in ("e4m3fn", "e5m2") for by in ("", "_rowwise"))}
PACKED = (".qweight", ".weight._data", "._weight_qdata")  # of AWQ and SVDQuant, quanto, torchao
ONLY_FP8 = "of quantised weights, only fp8 and MXFP8 are read; use the model in bf16 or fp8"
MX_PIECE = 32  # the values of a row that share a scale


def dequantised(
    tensors: dict[str, Tensor], source: str, headers: Iterable[Mapping[str, str]]
) -> dict[str, Tensor]:
    formats = _named_formats(tensors, headers, source) if RULES.get().named_formats else set()
    if unknown := sorted(formats - FORMATS):
        raise UsageError(f"{source} is quantised as {listed(unknown)}: {ONLY_FP8}")
    # Keyed by the layer's name, with its trailing dot.
    weights = {n.removesuffix("weight"): t for n, t in tensors.items() if n.endswith(".weight")}
    packed = [f"{n}weight is {t.dtype}" for n, t in weights.items() if _is_packed(t)]
    if packed := packed or [name for name in tensors if name.endswith(PACKED)]:
        raise UsageError(f"{source}: {listed(packed, 3)}: {ONLY_FP8}")
    fp8_layers = {layer for layer, weight in weights.items() if weight.dtype in FP8}
    scales = {
        layer: layer + name for layer in weights for name in SCALES if layer + name in tensors
    }
    if RULES.get().named_formats:
        _check_exponents([n for n in scales.values() if tensors[n].itemsize == 1], formats, source)
    if not fp8_layers and not scales:
        return tensors
    if scales and (unscaled := sorted(f"{layer}weight" for layer in fp8_layers - scales.keys())):
        raise UsageError(f"{source}: other fp8 weights have a scale, but not {listed(unscaled)}")
    return _with_scales_applied(tensors, fp8_layers, scales, source)


def _named_formats(
    tensors: Mapping[str, Tensor], headers: Iterable[Mapping[str, str]], source: str
) -> set[str]:
    """ComfyUI describes a layer in JSON: in a tensor of bytes, or in the header."""
    texts = [t[...] for name, t in tensors.items() if name.rpartition(".")[2] == "comfy_quant"]
    try:
        layers = [json.loads(bytes(text.tolist())) for text in texts]
        for header in headers:
            if "_quantization_metadata" in header:
                layers += json.loads(header["_quantization_metadata"])["layers"].values()
        return set(map(_format_of, layers))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{source} does not say how it is quantised: {error!r}") from None


def _format_of(layer: str | dict[str, Any]) -> str:
    if isinstance(layer, str):
        return layer
    is_rotated = layer.get("convrot") or (layer.get("params") or {}).get("convrot")
    return f"{layer['format']}{' with ConvRot' if is_rotated else ''}"


def _check_exponents(one_byte_scales: list[str], formats: set[str], source: str) -> None:
    """A file must name MXFP8, as shapes do not tell whether scales lie by rows or in tiles."""
    if one_byte_scales and MXFP8 not in formats:
        raise UsageError(
            f"{source} has scales of one byte, as MXFP8 does, but does not name its format, so "
            f"their order is unknown: {listed(one_byte_scales, 3)}"
        )
    if MXFP8 in formats and not one_byte_scales:
        raise UsageError(f"{source} names its format as MXFP8, but has no scales of one byte")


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
    if scale.itemsize == 1 and RULES.get().named_formats:
        return _scaled_by_tiles(weight, scale, subject)
    if scale.numel() == 1:
        return _lazy(
            weight, scale, lambda rows: read_rows(weight, rows).float() * scale.float().sum()
        )
    if len(scale) != len(weight) or weight.numel() % scale.numel():
        shapes = f"{list(scale.shape)} does not fit its shape {list(weight.shape)}"
        raise UsageError(f"{subject}: a scale of shape {shapes}")
    by_piece = scale.float().reshape(len(scale), -1, 1)

    def read(rows: Any) -> Tensor:
        values = read_rows(weight, rows).float()
        pieces: Tensor = values.flatten(1).unflatten(1, (by_piece.shape[1], -1))
        return (pieces * by_piece[rows]).view_as(values)

    return _lazy(weight, scale, read)


def _lazy(weight: Tensor, scale: Tensor, read: Callable[[Rows], Tensor]) -> Tensor:
    """Where a row has one scale, tell it, so that a role in fp8 is not rounded a second time."""
    values = LazyTensor(weight.shape, torch.float32, read)
    if weight.dtype == torch.float8_e4m3fn and scale.numel() in (1, *weight.shape[:1]):
        by_row = scale.float().reshape(-1, 1).clone()
        values.fp8_scale = by_row.where(by_row != 0, 1)
    return values


def _scaled_by_tiles(weight: Tensor, exponents: Tensor, subject: str) -> Tensor:
    """MXFP8. The scales are powers of two, in cuBLAS's tiles of 128 rows by 4 scales.

    A tile holds its rows in the order 0, 32, 64, 96, 1, 33 and so on.
    """
    pieces = weight.shape[-1] // MX_PIECE
    tile_rows, tile_columns = -(-len(weight) // 128), -(-pieces // 4)
    if (
        weight.shape[1:] != (pieces * MX_PIECE,)
        or exponents.numel() != tile_rows * tile_columns * 512
    ):
        shapes = f"{list(exponents.shape)} do not fit its shape {list(weight.shape)}"
        raise UsageError(f"{subject}: MXFP8 scales of shape {shapes}")

    def read(rows: Any) -> Tensor:
        tiles = read_rows(exponents, ...).view(torch.uint8).view(tile_rows, tile_columns, 32, 4, 4)
        row = torch.arange(len(weight))[rows]
        row_exponents = tiles[row // 128, :, row % 32, row % 128 // 32].flatten(1)[:, :pieces]
        scales = row_exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(MX_PIECE, 1)
        return read_rows(weight, rows).float() * scales

    return LazyTensor(weight.shape, torch.float32, read)
