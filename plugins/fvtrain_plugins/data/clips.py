"""Cuts samples out of a clip."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from fvtrain_plugins.data.footage import Footage, open_footage
from fvtrain_plugins.data.parts import WHOLE, Part
from fvtrain_plugins.data.video_frames import UnusableClip


def read_clip(path: Path, shape: tuple[int, int, int], fps: float, part: Part = WHOLE) -> Tensor:
    """[3, F, H, W] in [-1, 1]: the frames at `fps` from the start, centre-cropped and resized."""
    length, height, width = shape
    with open_footage(path, part) as footage:
        return next(samples_of(footage, [length], height, width, fps))


def samples_of(
    footage: Footage, lengths: Sequence[int], height: int, width: int, fps: float
) -> Iterator[Tensor]:
    """One after another from the start, each with the most of `lengths` frames that are left."""
    frames = footage.frames(fps, height, width)
    waiting = list(islice(frames, max(lengths)))
    if len(waiting) < min(lengths):
        raise UnusableClip(
            f"it is too short: {len(waiting)} frames at {fps:g} fps, not {min(lengths)}"
        )
    while length := max((each for each in lengths if each <= len(waiting)), default=0):
        sample, waiting = torch.stack(waiting[:length], dim=1), waiting[length:]
        yield sample
        del sample
        waiting += islice(frames, max(lengths) - len(waiting))
