"""Writes long videos to their files while they are made, and times that."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from fvtrain_plugins.api import family_of
from fvtrain_plugins.sampling.growing import GrowingVideo
from fvtrain_plugins.sampling.long_video import LongVideo
from fvtrain_plugins.sampling.progress import progress
from fvtrain_plugins.sampling.request import Request


class Speed(NamedTuple):
    """Of one video. Denoising, decoding and writing count; loading and encoding text do not."""

    frames_per_second: float
    seconds_to_first_frame: float

    def __str__(self) -> str:
        first = self.seconds_to_first_frame
        return f"{self.frames_per_second:.1f} a second, and the first after {first:.2f} s"


@torch.no_grad()
def write_streamed(
    video: LongVideo,
    request: Request,
    schedule: str,
    switches: Mapping[int, Tensor],
    files: Mapping[int, tuple[GrowingVideo, str]],
) -> Speed:
    """`files` has a file and a caption for each of the request's rows that is wanted."""
    fps, decode = family_of(video.run).codec.fps, video.codec.decoder()
    started, first_frame, left = time.perf_counter(), 0.0, video.frames
    with ExitStack() as stack:
        appends = {
            row: stack.enter_context(file.appending(fps, caption))
            for row, (file, caption) in files.items()
        }
        advance = stack.enter_context(progress(video.run, "sampling", video.frames, "frames"))
        for chunk in video.latents(request, schedule, switches):
            pixels = decode(chunk)[:, :, :left].cpu()
            first_frame = first_frame or time.perf_counter() - started
            for row, append in appends.items():
                append(pixels[row])
            left -= pixels.shape[2]
            advance(pixels.shape[2])
    return Speed(video.frames / (time.perf_counter() - started), first_frame)
