"""How a long video's scores change from its start to its end."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from fvtrain_plugins.evaluation.score_rows import DRIFT, END, without_intervals
from fvtrain_plugins.sampling.long_video import LongVideo, clip_frames
from fvtrain_plugins.sampling.request import Request


@torch.no_grad()
def start_and_end(video: LongVideo, request: Request, schedule: str) -> tuple[float, list[Tensor]]:
    """Return the seconds spent denoising, and the pixels of the first and the last clip."""
    length, decode = clip_frames(video.run), video.codec.decoder()
    start: list[Tensor] = []
    end: list[Tensor] = []
    seconds, began = 0.0, time.perf_counter()
    for chunk in video.latents(request, schedule):
        chunk.cpu()  # waits for the device
        seconds += time.perf_counter() - began
        pixels = decode(chunk).unbind(2)
        start, end = [*start, *pixels][:length], [*end, *pixels][-length:]
        began = time.perf_counter()
    return seconds, [torch.stack(frames, dim=2) for frames in (start, end)]


def with_drift(rows: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Add a drift row after each end row: its scores minus the start's, without intervals."""
    result = {}
    for label, row in rows.items():
        result[label] = row
        if label.endswith(END):
            schedule = label.removesuffix(END)
            scores = without_intervals(row)
            result[schedule + DRIFT] = {name: row[name] - rows[schedule][name] for name in scores}
    return result
