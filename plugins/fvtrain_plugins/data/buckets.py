"""The sizes at which videos of any shape cost about as much as the recipe's own."""

import math

from fvtrain import Run
from fvtrain_plugins.api import TakesAnySize, family_of
from fvtrain_plugins.data.sizes import Size
from fvtrain_plugins.protocols.family import pixel_size

MAX_ASPECT = 4

Sides = tuple[int, int]  # height and width in pixels


def video_shape(run: Run) -> tuple[int, int, int]:
    """Return the recipe's frames, height and width in pixels."""
    family = family_of(run)
    return pixel_size(family.codec, family.latent_shape)


def buckets_of(run: Run) -> list[Sides]:
    """Return the recipe's buckets: only its own size, if the model takes no other."""
    family, (_, height, width) = family_of(run), video_shape(run)
    if not isinstance(family, TakesAnySize) or family.side_multiple is None:
        return [(height, width)]
    return buckets(height, width, family.side_multiple)


def buckets(height: int, width: int, multiple: int) -> list[Sides]:
    """Return the largest square within that area, and each size of which no side can grow."""
    cells = height * width // multiple**2
    square = math.isqrt(cells)
    grids = {(square, square)}
    for short in range(1, square + 1):
        long = cells // short
        if cells // long == short and long <= MAX_ASPECT * short:
            grids |= {(short, long), (long, short)}
    sizes = {(rows * multiple, columns * multiple) for rows, columns in grids}
    return sorted(sizes | {(height, width), (width, height)})


def nearest(sizes: list[Sides], shown: Size) -> Sides:
    """Return the size that crops `shown` the least."""
    return min(sizes, key=lambda sides: shown.lost_to(Size(*sides)))
