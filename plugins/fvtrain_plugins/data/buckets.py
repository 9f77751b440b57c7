"""The sizes at which videos of any shape cost about as much as the recipe's own."""

import math

from fvtrain import Run
from fvtrain_plugins.api import TakesAnySize, family_of
from fvtrain_plugins.data.pictures import Size

WIDEST = 4  # the ratio of the sides

Sides = tuple[int, int]  # height and width in pixels


def video_shape(run: Run) -> tuple[int, int, int]:
    """The recipe's frames, height and width in pixels."""
    family = family_of(run)
    (_, frames, height, width), (time, rows, columns) = family.latent_shape, family.codec.stride
    return (frames - 1) * time + 1, height * rows, width * columns


def buckets_of(run: Run) -> list[Sides]:
    """Just the recipe's own size, if the model takes no other."""
    family, (_, height, width) = family_of(run), video_shape(run)
    if not isinstance(family, TakesAnySize) or family.side_multiple is None:
        return [(height, width)]
    return buckets(height, width, family.side_multiple)


def buckets(height: int, width: int, multiple: int) -> list[Sides]:
    """The largest square within that area, and each size there of which neither side can grow."""
    cells = height * width // multiple**2
    square = math.isqrt(cells)
    found = {(square, square)}
    for short in range(1, square + 1):
        long = cells // short
        if cells // long == short and long <= WIDEST * short:
            found |= {(short, long), (long, short)}
    sizes = {(rows * multiple, columns * multiple) for rows, columns in found}
    return sorted(sizes | {(height, width), (width, height)})


def nearest(sizes: list[Sides], shown: Size) -> Sides:
    """The one that crops the least."""
    return min(sizes, key=lambda sides: shown.lost_to(Size(*sides)))
