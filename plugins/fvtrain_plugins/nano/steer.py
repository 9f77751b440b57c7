"""Nano's world to play in: on swerve's torus, the arrow keys move the shape."""

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.nano import swerve, world
from fvtrain_plugins.nano.world import SIZE, Scene

KEYS = world.DIRECTIONS
CHANGE = 0.5  # the chance that a frame's keys are drawn anew
BOTH = 0.2  # the chance that an axis stands still because both its keys are down
SCENES = [scene for scene in world.SCENES if scene.direction == 0]


def caption(scene: Scene) -> str:
    return f"a {world.COLOURS[scene.colour]} {world.SHAPES[scene.shape]}"


def draw_keys(random: Random, frames: int) -> Tensor:
    """Return [frames, 4]. All nine moves are as likely, so a guess is right one time in nine."""
    rows: list[list[float]] = []
    for frame in range(frames):
        if rows and random.at(frame).uniform() >= CHANGE:
            rows.append(rows[-1])
        else:
            rows.append([key for axis in "xy" for key in _two_keys(random.at(frame, axis))])
    return torch.tensor(rows)


def _two_keys(random: Random) -> tuple[float, float]:
    both = float(random.at("both").uniform() < BOTH)
    return ((1.0, 0.0), (0.0, 1.0), (both, both))[random.integer(3)]


def moves(keys: Tensor) -> Tensor:
    """Return the moves [B, F − 1, 2] between frames, for the `keys` [B, F, 4] at each."""
    return swerve.SPEED * keys[:, :-1].float() @ world.HEADINGS


def film(scenes: list[Scene], starts: Tensor, keys: Tensor) -> Tensor:
    """`starts` [B, 2] are uniform on [0, 1)."""
    colours, shapes, _ = torch.tensor(scenes).unbind(1)
    centres = torch.cat([SIZE * starts[:, None], moves(keys)], dim=1).cumsum(1)
    return world.paint(colours, swerve.draw(shapes[:, None], centres))
