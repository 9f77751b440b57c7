"""Nano's world: one coloured shape glides across six frames of 16×16 pixels."""

import itertools
import math
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

Name = Literal["glide", "swerve", "weave", "steer"]  # the others add to this module's world

FRAMES, SIZE = 6, 16
COLOURS = ("red", "green", "blue")
SHAPES = ("disc", "ring")
DIRECTIONS = ("left", "right", "up", "down")
HEADINGS = torch.tensor([[0.0, -1.0], [0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]])  # (y, x)
SLOWEST, FASTEST = 1.1, 1.7  # pixels a frame
MARGIN = 3.0  # from a shape's centre to the outermost pixel
LATENT_GAIN = 2.0


class Scene(NamedTuple):
    colour: int
    shape: int
    direction: int

    @property
    def caption(self) -> str:
        return f"a {COLOURS[self.colour]} {SHAPES[self.shape]} moving {DIRECTIONS[self.direction]}"


SCENES = [Scene(*choice) for choice in itertools.product(range(3), range(2), range(4))]


def _cosine_basis(size: int) -> Tensor:
    frequency, position = torch.arange(size)[:, None], torch.arange(size) + 0.5
    basis = torch.cos(math.pi * frequency * position / size)
    lengths: Tensor = basis.norm(dim=1, keepdim=True)
    return basis / lengths


# Keeps the lower half of the cosine spectrum. Its rows are orthonormal.
_HALVE = _cosine_basis(SIZE // 2).T @ _cosine_basis(SIZE)[: SIZE // 2]


def encode(videos: Tensor) -> Tensor:
    """Pixels [B, 3, F, 16, 16] in [-1, 1] to latents [B, 12, F, 4, 4]."""
    halve = _HALVE.to(videos.device, non_blocking=True)
    small = halve @ ((videos + 1) / 2) @ halve.T * LATENT_GAIN
    return rearrange(small, "b c f (h p) (w q) -> b (c p q) f h w", p=2, q=2)


def decode(latents: Tensor) -> Tensor:
    return (unpack(latents) * 2 - 1).clamp(-1, 1)


def unpack(latents: Tensor) -> Tensor:
    """Return each colour's brightness, which is linear in the latents. A colour has 4 channels."""
    halve = _HALVE.to(latents.device, non_blocking=True)
    small = rearrange(latents, "b (c p q) f h w -> b c f (h p) (w q)", p=2, q=2)
    return halve.T @ small @ halve / LATENT_GAIN


def draw(shapes: Tensor, centres: Tensor) -> Tensor:
    """Brightness [..., 16, 16] of `shapes` [...] at `centres` [..., 2]."""
    offsets = (torch.arange(SIZE) - centres[..., None]).square()
    return shade(shapes, offsets)


def shade(shapes: Tensor, offsets: Tensor) -> Tensor:
    """As `draw`, from each row's and column's squared distance to the centre, [..., 2, 16]."""
    radius = (offsets[..., 0, :, None] + offsets[..., 1, None, :]).sqrt()
    disc = torch.sigmoid((2.7 - radius) / 0.6)
    ring = torch.exp(-0.5 * ((radius - 2.8) / 1.1).square())
    return torch.where(shapes[..., None, None] == 0, disc, ring) * 0.9


def film(scenes: list[Scene], chance: Tensor) -> Tensor:
    """Videos of `scenes`. `chance` [B, 3], uniform on [0, 1), sets each one's speed and start."""
    colours, shapes, directions = torch.tensor(scenes).unbind(1)
    speed = SLOWEST + (FASTEST - SLOWEST) * chance[:, :1]
    room = SIZE - 1 - 2 * MARGIN
    along = (chance[:, 1:2] - 0.5) * (room - speed * (FRAMES - 1))
    along = along + speed * (torch.arange(FRAMES) - (FRAMES - 1) / 2)
    across = (chance[:, 2:] - 0.5) * room
    heading = HEADINGS[directions, None]
    centres = (SIZE - 1) / 2 + along[..., None] * heading + across[..., None] * heading.flip(-1)
    return paint(colours, draw(shapes[:, None], centres))


def paint(colours: Tensor, brightness: Tensor) -> Tensor:
    """Videos in [-1, 1] from `colours` [B] and `brightness` [B, F, 16, 16]."""
    return torch.eye(3)[colours, :, None, None, None] * brightness[:, None] * 2 - 1
