"""Reads a clip's mask in step with the clip, and reduces it to a weight for each latent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d

from fvtrain import UsageError
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.footage import RANGE_SLACK, Footage, open_footage
from fvtrain_plugins.data.media_files import UnusableClip, is_folder
from fvtrain_plugins.data.parts import Part
from fvtrain_plugins.data.pictures import BLACK

NOISE = 16 / 255  # that compression leaves on black and on white

NextMask = Callable[[Tensor], Tensor]  # from a sample's pixels to its mask, [F, H, W] in [0, 1]


@contextmanager
def reading_mask(item: Item, sides: Sides, fps: float) -> Iterator[NextMask]:
    """Yield a function to call for each of the clip's samples in turn."""
    assert item.video is not None
    path = item.mask
    if path is None:
        yield lambda pixels: torch.ones_like(pixels[0])
        return
    refuse = partial(refusing, f"the mask {path}", alternative="pass --masks none")
    with ExitStack() as stack:
        with refuse():
            part = item.part if path == item.video else fitting_part(path, item.video, item.part)
            footage = stack.enter_context(open_footage(path, part, BLACK))
            frames = footage.frames(fps, *sides)
            frames = repeat(next(frames)) if footage.is_still else frames

        def next_mask(pixels: Tensor) -> Tensor:
            with refuse():
                taken = list(islice(frames, pixels.shape[1]))
                if len(taken) < pixels.shape[1]:
                    raise UnusableClip(f"it is shorter than {item.video}")
            over_black = torch.stack(taken, dim=1)
            if path == item.video:  # the sample itself lies over white
                return 1 - (pixels - over_black).mean(0) / 2
            return (over_black.amax(0) + 1) / 2

        yield next_mask


def latent_weights(mask: Tensor, stride: tuple[int, int, int]) -> Tensor:
    """Return [1, F, H, W]. A latent takes the least of its pixels, so one masked pixel hides it."""
    mask = mask.where(mask > NOISE, 0).where(mask < 1 - NOISE, 1)
    # The first frame has a latent of its own.
    frames = torch.cat([mask[:1].expand(stride[0] - 1, -1, -1), mask])
    weights: Tensor = -max_pool3d(-frames[None], stride)
    return weights


@contextmanager
def refusing(subject: object, alternative: str = "") -> Iterator[None]:
    """A bad clip is skipped. A bad mask or control stops the job, as most share the fault."""
    try:
        yield
    except UnusableClip as reason:
        advice = "Mend it and repeat the command" + (f", or {alternative}" if alternative else "")
        raise UsageError(f"{subject} cannot be used: {reason}. {advice}") from None


def fitting_part(path: Path, video: Path, part: Part) -> Part:
    """Check the whole mask against the whole clip, and return the part of it to read."""
    with open_footage(video, Part(rate=part.rate)) as clip:
        rate = (clip.rate or part.rate) if is_folder(path) else None
        with open_footage(path, Part(rate=rate)) as mask:
            if _sides(mask) != _sides(clip):
                raise UnusableClip(f"it is {_sides(mask)}, but {video} is {_sides(clip)}")
            if mask.is_still or clip.is_still:
                return Part(box=part.box)
            if mask.is_timed != clip.is_timed:
                raise UnusableClip(f"of it and {video}, only one has a frame rate")
            if mask.seconds and clip.seconds and mask.seconds > clip.seconds + RANGE_SLACK:
                raise UnusableClip(f"it lasts {mask.seconds:g} s, but {video} {clip.seconds:g} s")
    return part._replace(rate=rate)


def _sides(footage: Footage) -> str:
    return f"{footage.size.width:.0f}×{footage.size.height:.0f}"
