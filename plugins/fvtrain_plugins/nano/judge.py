"""Scores nano videos from their pixels alone."""

from functools import cache

import torch
from torch import Tensor

from fvtrain_plugins.nano import world
from fvtrain_plugins.nano.world import Scene

COLOUR_SHARE = 0.9  # of each frame's energy, in the caption's colour
BLOB_SHARE, BLOB_RADIUS = 0.9, 5.0  # of each frame's energy, this near to the shape's centre
DIMMEST, BRIGHTEST = 0.4, 2.0  # each frame's energy over the ideal shape's
SHORTEST_TRAVEL = 0.6 * world.SLOWEST * (world.FRAMES - 1)
WIDEST_DRIFT = 0.5  # across the motion, over the travel along it
REAL_SPREAD = (world.SIZE - 1 - 2 * world.MARGIN) / 12**0.5


@cache
def _templates() -> tuple[Tensor, Tensor]:
    """Centres [N, 2] a fifth of a pixel apart, and both ideal shapes there [2, N, pixels]."""
    axis = torch.arange(1.0, world.SIZE - 1.9, 0.2)
    centres = torch.cartesian_prod(axis, axis)
    drawn = world.draw(torch.arange(2)[:, None], centres)[:, None].expand(-1, 3, -1, -1, -1)
    # As the codec renders them, so that a perfect model has no error.
    return centres, (world.decode(world.encode(drawn * 2 - 1))[:, 0].flatten(2) + 1) / 2


def _fit(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Each shape's least squared error [B, F, 2] on frames [B, F, pixels], and where."""
    templates = _templates()[1]
    products = torch.einsum("bfp,snp->bfsn", frames, templates)
    return (templates.square().sum(2) - 2 * products).min(3)


def score(videos: Tensor, scenes: list[Scene]) -> dict[str, float]:
    """`pass`, `error` and `diversity` of videos [B, 3, F, 16, 16] in [-1, 1].

    Pass alone rewards collapse, so the three belong together.
    """
    return summarise(measure(videos, scenes), scenes)


def measure(videos: Tensor, scenes: list[Scene]) -> Tensor:
    """[B, 3]: whether each video passes, its error, and where across the motion it starts."""
    pixels = ((videos.float().cpu() + 1) / 2).flatten(3)
    colours, shapes, directions = torch.tensor(scenes).unbind(1)
    rows = torch.arange(len(scenes))
    fits = [_fit(part) for part in pixels[rows, colours].split(64)]
    misfit, places = (torch.cat(parts) for parts in zip(*fits, strict=True))
    all_centres, templates = _templates()
    place = places[rows, :, shapes]
    centres, ideal = all_centres[place], templates[shapes[:, None], place]

    heading = world.HEADINGS[directions, None]
    along, across = (centres * heading).sum(2), (centres * heading.flip(2)).sum(2)
    travel, drift = along[:, -1] - along[:, 0], (across[:, -1] - across[:, 0]).abs()
    passed = (
        _is_one_blob_of_the_colour(pixels, colours, centres, ideal)
        & (misfit.sum(1).argmin(1) == shapes)
        & (travel >= SHORTEST_TRAVEL)
        & (drift <= WIDEST_DRIFT * travel)
    )

    wanted = torch.eye(3)[colours, :, None, None] * ideal[:, None]
    error = (pixels - wanted).square().sum((1, 2, 3)) / ideal.square().sum((1, 2))
    return torch.stack([passed.float(), error, across[:, 0]], dim=1)


def _is_one_blob_of_the_colour(
    pixels: Tensor, colours: Tensor, centres: Tensor, ideal: Tensor
) -> Tensor:
    """[B]: whether that holds in every frame."""
    energy = pixels.square()
    total = energy.sum((1, 3))
    in_colour = energy[torch.arange(len(colours)), colours].sum(2)
    axis = torch.arange(float(world.SIZE))
    near = (torch.cartesian_prod(axis, axis) - centres[:, :, None]).norm(dim=3) <= BLOB_RADIUS
    in_blob: Tensor = (energy.sum(1) * near).sum(2)
    brightness = total / ideal.square().sum(2)
    return (
        (in_colour >= COLOUR_SHARE * total)
        & (in_blob >= BLOB_SHARE * total)
        & (brightness > DIMMEST)
        & (brightness < BRIGHTEST)
    ).all(1)


def summarise(measures: Tensor, scenes: list[Scene]) -> dict[str, float]:
    passed, error, across = measures.unbind(1)
    starts = [across[[scene == other for other in scenes]] for scene in sorted(set(scenes))]
    spread = torch.stack([start.var() for start in starts]).mean().sqrt()
    return {
        "pass": passed.mean().item(),
        "error": error.mean().item(),
        "diversity": spread.item() / REAL_SPREAD,
    }
