"""Nano's harder world: on a torus, a shape also moves sideways, and each chunk picks the side."""

import torch
from torch import Tensor

from fvtrain_plugins.nano import world
from fvtrain_plugins.nano.world import SIZE, Scene

SPEED = 2.0  # pixels a frame, both in the caption's direction and sideways
CHUNK_FRAMES = 2


def shortest(offsets: Tensor) -> Tensor:
    """Wrap each offset the short way round the torus, into [-8, 8)."""
    return (offsets + SIZE / 2) % SIZE - SIZE / 2


def draw(shapes: Tensor, centres: Tensor) -> Tensor:
    """Brightness [..., 16, 16] of `shapes` [...] at `centres` [..., 2]."""
    return world.shade(shapes, shortest(torch.arange(SIZE) - centres[..., None]).square())


def chunks_in(frames: int) -> int:
    return -(-frames // CHUNK_FRAMES)


def film(scenes: list[Scene], starts: Tensor, coins: Tensor, frames: int) -> Tensor:
    """Videos of any length. `starts` [B, 2] and `coins` [B, chunks] are uniform on [0, 1).

    A chunk's coin decides the side of the moves into its frames.
    """
    colours, shapes, directions = torch.tensor(scenes).unbind(1)
    heading = world.HEADINGS[directions, None]
    sides = torch.where(coins < 0.5, -1.0, 1.0).repeat_interleave(CHUNK_FRAMES, 1)
    moves = SPEED * (heading + sides[:, 1:frames, None] * heading.flip(-1))
    centres = torch.cat([SIZE * starts[:, None], moves], dim=1).cumsum(1)
    return world.paint(colours, draw(shapes[:, None], centres))
