"""Networks that turn hidden states, each [B, frames, rows, columns, width], into logits [B, n].

None has dropout or a norm across samples, so a sample's logits do not depend on its batch.
"""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, layer_norm, scaled_dot_product_attention

from fvtrain_plugins.api import Work

GROUPS = 8  # of a group norm's channels, and of attention's heads
SLOPE = 0.2


class ConvolutionHead(nn.Module):
    """After FastGen's: a logit for each block, from 3-D convolutions at several scales."""

    def __init__(self, blocks: int, width: int, channels: int, scales: Sequence[int]) -> None:
        super().__init__()
        self.channels, self.scales = channels, scales
        self.branches = nn.ModuleList(_Branch(width, channels, scales) for _ in range(blocks))

    def forward(self, *hidden: Tensor) -> Tensor:
        pairs = zip(self.branches, hidden, strict=True)
        return torch.cat([branch(_normed(states)) for branch, states in pairs], dim=1)

    def work(self, *hidden: Tensor) -> Work:
        """Count FLOPs for the performance monitor. The pooled layers are too small to count."""
        batch, *grid, width = hidden[0].shape
        cells = sum(math.prod(math.ceil(size / scale) for size in grid) for scale in self.scales)
        narrowing = len(self.scales) * math.prod(grid) * width * self.channels
        return _work(2 * batch * len(hidden) * (narrowing + cells * 27 * self.channels**2))


class _Branch(nn.Module):
    def __init__(self, width: int, channels: int, scales: Sequence[int]) -> None:
        super().__init__()
        self.scales = nn.ModuleList(_Scale(width, channels, scale) for scale in scales)
        inner = channels * len(scales)
        self.logit = nn.Sequential(
            nn.Linear(inner, inner), nn.LeakyReLU(SLOPE), nn.Linear(inner, 1)
        )

    def forward(self, states: Tensor) -> Tensor:
        logit: Tensor = self.logit(torch.cat([scale(states) for scale in self.scales], dim=1))
        return logit


class _Scale(nn.Module):
    def __init__(self, width: int, channels: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.narrow = nn.Linear(width, channels)
        self.before = nn.Sequential(nn.GroupNorm(GROUPS, channels), nn.LeakyReLU(SLOPE))
        self.after = nn.Sequential(
            nn.Conv3d(channels, channels, 3, padding=1),
            nn.GroupNorm(GROUPS, channels),
            nn.LeakyReLU(SLOPE),
        )

    def forward(self, states: Tensor) -> Tensor:
        volume = self.before(rearrange(self.narrow(states), "b f h w c -> b c f h w"))
        features: Tensor = self.after(pooled(volume, self.scale))
        return features.mean((2, 3, 4))


def pooled(volume: Tensor, scale: int) -> Tensor:
    """Means over cubes of [B, C, F, H, W]. `avg_pool3d` has no deterministic backward on a GPU."""
    # A video that is shorter or narrower than the scale is pooled whole along that axis.
    frames, *cell = (min(scale, size) for size in volume.shape[2:])
    in_space = avg_pool2d(volume.flatten(1, 2), cell, ceil_mode=True)
    by_frame = in_space.reshape(*volume.shape[:3], -1)
    return torch.unflatten(avg_pool2d(by_frame, (frames, 1), ceil_mode=True), 3, in_space.shape[2:])


class AttentionHead(nn.Module):
    """After Self-Forcing's: a learned token for each block reads its tokens. One logit in all."""

    def __init__(self, blocks: int, width: int, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.readers = nn.ModuleList(_Reader(width, channels) for _ in range(blocks))
        self.logit = nn.Sequential(
            nn.LayerNorm(blocks * channels),
            nn.Linear(blocks * channels, channels),
            nn.SiLU(),
            nn.Linear(channels, 1),
        )

    def forward(self, *hidden: Tensor) -> Tensor:
        pairs = zip(self.readers, hidden, strict=True)
        tokens = [reader(_normed(states)) for reader, states in pairs]
        logit: Tensor = self.logit(torch.cat(tokens, dim=1))
        return logit

    def work(self, *hidden: Tensor) -> Work:
        """Count FLOPs for the performance monitor. Only the keys and values matter."""
        return _work(4 * self.channels * sum(states.numel() for states in hidden))


class _Reader(nn.Module):
    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.randn(channels))
        self.keys_and_values = nn.Linear(width, 2 * channels)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.GELU(),
            nn.Linear(2 * channels, channels),
        )

    def forward(self, states: Tensor) -> Tensor:
        pattern = "b f h w (pair heads d) -> pair b heads (f h w) d"
        keys, values = rearrange(self.keys_and_values(states), pattern, pair=2, heads=GROUPS)
        query = self.token.view(1, GROUPS, 1, -1).expand(len(states), -1, -1, -1)
        token = self.token + scaled_dot_product_attention(query, keys, values).flatten(1)
        result: Tensor = token + self.feed_forward(token)
        return result


def _normed(states: Tensor) -> Tensor:
    """Normalise, as a deep model's hidden states grow from block to block."""
    return layer_norm(states, states.shape[-1:])


def _work(flops: float) -> Work:
    return Work(flops, frames=0, tokens=0, pairs=0, dense_pairs=0)
