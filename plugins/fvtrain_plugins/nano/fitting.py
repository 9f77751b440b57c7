"""Finds the caption's shape in each frame of a nano video. Both worlds' judges start from that."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fvtrain_plugins.nano import world
from fvtrain_plugins.nano.world import Scene

COLOUR_SHARE = 0.9  # of each frame's energy, in the caption's colour
BLOB_SHARE, BLOB_RADIUS = 0.9, 5.0  # of each frame's energy, this near to the shape's centre
DIMMEST, BRIGHTEST = 0.4, 2.0  # each frame's energy over the ideal shape's
FRAMES_AT_ONCE = 384


class Fit(NamedTuple):
    centres: Tensor  # [B, F, 2]
    error: Tensor  # [B]: the squared error against the ideal shape there, over its energy
    looks_right: Tensor  # [B]: the caption's shape and colour, as one blob in every frame


class Templates:
    """Both ideal shapes at each of `centres` [N, 2]. `shortest` maps offsets round a torus."""

    def __init__(
        self,
        centres: Tensor,
        draw: Callable[[Tensor, Tensor], Tensor],
        shortest: Callable[[Tensor], Tensor],
    ) -> None:
        self.centres, self.shortest = centres, shortest
        drawn = draw(torch.arange(2)[:, None], centres)[:, None]
        # As the codec renders them, so that a perfect model has no error.
        self.pixels = (world.decode(world.encode(drawn * 2 - 1))[:, 0].flatten(2) + 1) / 2
        self.energies = self.pixels.square().sum(2)

    def fit(self, videos: Tensor, scenes: list[Scene]) -> Fit:
        """`videos` are [B, 3, F, 16, 16], in [-1, 1]."""
        pixels = ((videos.float().cpu() + 1) / 2).flatten(3)
        colours, shapes, _ = torch.tensor(scenes).unbind(1)
        rows = torch.arange(len(scenes))
        frames = pixels[rows, colours].flatten(0, 1)
        best = [self._best(part) for part in frames.split(FRAMES_AT_ONCE)]
        misfit, places = (
            torch.cat(parts).unflatten(0, (len(scenes), -1)) for parts in zip(*best, strict=True)
        )
        place = places[rows, :, shapes]
        centres, ideal = self.centres[place], self.pixels[shapes[:, None], place]

        wanted = torch.eye(3)[colours, :, None, None] * ideal[:, None]
        error = (pixels - wanted).square().sum((1, 2, 3)) / ideal.square().sum((1, 2))
        is_the_shape = misfit.sum(1).argmin(1) == shapes
        is_one_blob = self._is_one_blob_of_the_colour(pixels, colours, centres, ideal)
        return Fit(centres, error, is_the_shape & is_one_blob)

    def _best(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return each shape's least squared error [frames, 2] on [frames, pixels], and where."""
        products = torch.einsum("fp,snp->fsn", frames, self.pixels)
        return products.mul_(-2).add_(self.energies).min(2)  # in place, as they take megabytes

    def _is_one_blob_of_the_colour(
        self, pixels: Tensor, colours: Tensor, centres: Tensor, ideal: Tensor
    ) -> Tensor:
        """Return [B]: whether every frame is one blob of the caption's colour and brightness."""
        energy = pixels.square()
        total = energy.sum((1, 3))
        in_colour = energy[torch.arange(len(colours)), colours].sum(2)
        axis = torch.arange(float(world.SIZE))
        offsets = self.shortest(torch.cartesian_prod(axis, axis) - centres[:, :, None])
        in_blob: Tensor = (energy.sum(1) * (offsets.norm(dim=3) <= BLOB_RADIUS)).sum(2)
        brightness = total / ideal.square().sum(2)
        return (
            (in_colour >= COLOUR_SHARE * total)
            & (in_blob >= BLOB_SHARE * total)
            & (brightness > DIMMEST)
            & (brightness < BRIGHTEST)
        ).all(1)


def along_and_across(vectors: Tensor, scenes: list[Scene]) -> tuple[Tensor, Tensor]:
    """Split `vectors` [B, F, 2] into parts [B, F] along each caption's direction and across it."""
    heading = world.HEADINGS[[scene.direction for scene in scenes], None]
    return (vectors * heading).sum(2), (vectors * heading.flip(2)).sum(2)
