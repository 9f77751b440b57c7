"""Nano's textured world: swerve's shape, over a background of fine stripes whose law is exact.

Each 4×4 cell of a frame has an upright and a level stripe, of standard normal strengths. Half of
their variance stays the same through a video, and half is new in each frame. The background takes
the two colours that the shape does not, so the judge can tell the two apart.
"""

import math

import torch
from torch import Tensor

from fvtrain_plugins.nano import world
from fvtrain_plugins.nano.world import Scene

BACKGROUND = 0.35  # its mean brightness, which leaves four deviations of room above black
DEVIATION = 0.085  # of a pixel's brightness
STILL_SHARE = 0.5
STRIPES = torch.tensor([[1.0, -1.0, 1.0, -1.0], [1.0, 1.0, -1.0, -1.0]])  # as latent channels
CELLS = 4  # along a side
PLACES = len(STRIPES) * CELLS**2  # the strengths in a frame


def _patterns() -> Tensor:
    """Return orthogonal images [PLACES, 16, 16] that the codec keeps unchanged."""
    strengths = torch.eye(PLACES).unflatten(1, (len(STRIPES), CELLS, CELLS))
    images = world.unpack(torch.einsum("nshw,sc->nchw", strengths, STRIPES)[:, :, None])[:, 0, 0]
    return images * DEVIATION / images.square().sum(0).mean().sqrt()


PATTERNS = _patterns()
VALUES = 2 * STRIPES.shape[1]  # the latent values that one strength changes, in both colours
# Along a strength's own direction among the latents. The codec keeps energy, but for its gain.
LATENT_VARIANCE = 2 * world.LATENT_GAIN**2 * PATTERNS[0].square().sum().item()


def strengths_from(normal: Tensor) -> Tensor:
    """Return [B, F, PLACES] from standard normal draws [B, 1 + F, PLACES]."""
    return math.sqrt(STILL_SHARE) * normal[:, :1] + math.sqrt(1 - STILL_SHARE) * normal[:, 1:]


def background(scenes: list[Scene], strengths: Tensor) -> Tensor:
    """Return what the background adds to videos [B, 3, F, 16, 16] in [-1, 1]."""
    brightness = BACKGROUND + torch.einsum("bfn,nhw->bfhw", strengths, PATTERNS)
    return 2 * _other_colours(scenes)[:, :, None, None, None] * brightness[:, None]


def strengths_in(videos: Tensor, scenes: list[Scene]) -> Tensor:
    """Return the strengths [B, F, PLACES] that explain the background of `videos` best."""
    brightness = torch.einsum("bcfhw,bc->bfhw", (videos + 1) / 2, _other_colours(scenes) / 2)
    products = torch.einsum("bfhw,nhw->bfn", brightness - BACKGROUND, PATTERNS)
    return products / PATTERNS.square().sum((1, 2))


def _other_colours(scenes: list[Scene]) -> Tensor:
    return 1 - torch.eye(3)[[scene.colour for scene in scenes]]
