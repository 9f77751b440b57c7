"""ComfyUI's scaled fp8: a layer's `weight` holds codes, which its `weight_scale` multiplies."""

import json
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor, nn

from fvtrain import Blueprint
from fvtrain.roles.fp8 import FP8, to_fp8
from fvtrain.tensors.lazy import LazyTensor

SMALLEST_SCALE = 1e-8
# Products in fp8 would round the activations too, which no training here has allowed for.
LAYER = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}


def block_matrices(blueprint: Blueprint) -> list[str]:
    """Name the weights that are rounded. The embeddings, the norms and the head are not."""
    in_blocks = set(blueprint.blocks.modules())
    layers = blueprint.module.named_modules()
    return [f"{path}.weight" for path, x in layers if x in in_blocks and isinstance(x, nn.Linear)]


def came_in_fp8(blueprint: Blueprint) -> bool:
    weights = (blueprint.weights or {}).values()
    return any(x.dtype == FP8 or getattr(x, "fp8_scale", None) is not None for x in weights)


def in_fp8(weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the lazy codes and scales of `weights`, and the header that lists them."""
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        tensors[name], tensors[f"{name}_scale"] = _codes_and_scale(weight)
    layers = {name.removesuffix(".weight"): LAYER for name in weights}
    header = json.dumps({"format_version": "1.0", "layers": layers})
    return tensors, {"_quantization_metadata": header}


def _codes_and_scale(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale: Callable[[], Tensor] = cache(
        lambda: (weight[:].abs().max().float() / torch.finfo(FP8).max).clamp(min=SMALLEST_SCALE)
    )
    codes = LazyTensor(weight.shape, FP8, lambda rows: to_fp8(weight[rows], scale()))
    return codes, LazyTensor((), torch.float32, lambda _: scale())
