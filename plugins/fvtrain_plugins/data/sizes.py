"""A picture's size as it is shown, and its crop to a model's size."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

NOTABLE_CROP = 0.1  # the share of a picture whose loss is worth telling
HEAVY_CROP = 1 / 3  # and beyond which its caption may describe what is gone
# Values. As floats, more are mapped anew for each frame, which takes as long as resizing them.
LARGE_FRAME = 2**23
STRIP_ROWS = 128


class Size(NamedTuple):
    height: float
    width: float

    @property
    def aspect(self) -> float:
        return self.width / self.height

    def lost_to(self, other: "Size") -> float:
        """Return the share that a crop to the shape of `other` cuts off."""
        return 1 - min(self.aspect / other.aspect, other.aspect / self.aspect)


def fitted(pixels: Tensor, shown: Size, height: int, width: int) -> Tensor:
    """Centre-crop and resize `pixels`, displayed at size `shown`, to [3, H, W] in [-1, 1]."""
    scale = min(shown.height / height, shown.width / width)
    for axis, share in ((1, height * scale / shown.height), (2, width * scale / shown.width)):
        kept = max(1, round(pixels.shape[axis] * share))
        pixels = pixels.narrow(axis, (pixels.shape[axis] - kept) // 2, kept)
    resize = partial(torch.nn.functional.interpolate, mode="bilinear", antialias=True)
    pixels = pixels[None]
    if pixels.numel() > LARGE_FRAME:  # the width first, as one call would, so the values are equal
        strips = pixels.split(STRIP_ROWS, dim=2)
        pixels = torch.cat([resize(strip.float(), (strip.shape[2], width)) for strip in strips], 2)
    resized: Tensor = resize(pixels.float(), (height, width))[0]
    return resized.div_(127.5).sub_(1)
