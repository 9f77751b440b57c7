"""Wan's VAE with fewer passes over memory. On a GPU those take half of the stock one's time."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPS = 1e-26  # it only keeps zeros from becoming NaN, as `normalize`'s does


def streamlined(vae: Any) -> Any:
    """Speed `vae` up in place. Its results change only by rounding."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanRMS_norm

    for module in vae.modules():
        if isinstance(module, WanCausalConv3d):
            module.forward = MethodType(_convolve, module)
        elif isinstance(module, WanRMS_norm):
            module.forward = MethodType(_normalise, module)
    nn.utils.convert_conv3d_weight_memory_format(vae, torch.channels_last_3d)
    nn.utils.convert_conv2d_weight_memory_format(vae, torch.channels_last)
    return vae


def _convolve(layer: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """The convolution pads rows and columns itself, where diffusers makes a padded copy."""
    columns, _, rows, _, frames, _ = layer._padding
    if frames and cache_x is not None:
        x, frames = torch.cat([cache_x, x], dim=2), frames - cache_x.shape[2]
    if frames:
        x = functional.pad(x, (0, 0, 0, 0, frames, 0))
    return functional.conv3d(x, layer.weight, layer.bias, layer.stride, (0, rows, columns))


def _normalise(layer: Any, x: Tensor) -> Tensor:
    """One kernel in place of five. Wan's norms are over the channels, and have no bias."""
    weight = layer.gamma.flatten()
    return functional.rms_norm(x.movedim(1, -1), weight.shape, weight, EPS).movedim(-1, 1)
