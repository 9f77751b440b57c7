"""Lays out validation videos so that one prompt and seed can be compared across runs and steps."""

import re
from base64 import b64encode
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup, escape

from fvtrain_plugins.report.runs import RunRecord

NAME = re.compile(r"(?P<variant>.*)_prompt\d+_seed(?P<seed>\d+)")
MAX_STEPS = 8
# Upper bounds on the markup of a gallery, of a row or a sheet, and of a video.
GALLERY_BYTES, ROW_BYTES, VIDEO_BYTES = 800, 400, 120


class Strip(NamedTuple):
    run: int
    variant: str  # a schedule, or a number of steps
    videos: dict[int, Path]  # by step


class Gallery(NamedTuple):
    caption: str
    seed: str
    steps: list[int]  # a strip's latest video follows these, if it is of another step
    strips: list[Strip]

    @property
    def videos(self) -> int:
        return sum(len(strip.videos) for strip in self.strips)

    @property
    def has_other_steps(self) -> bool:
        return any(max(strip.videos) not in self.steps for strip in self.strips)


def galleries(runs: list[RunRecord], budget: float) -> list[Gallery]:
    """Return as many as fit in `budget` bytes. The last drops steps, then strips, to fit."""
    by_prompt: dict[tuple[str, str], list[Strip]] = {}
    for number, run in enumerate(runs):
        for (name, caption), files in run.videos.items():
            parts = NAME.fullmatch(name)
            variant, seed = parts.groups() if parts else (name, "")
            by_prompt.setdefault((caption, seed), []).append(Strip(number, variant, files))
    shown = []
    for (caption, seed), strips in by_prompt.items():
        budget -= GALLERY_BYTES + _text_bytes(caption + seed)
        for step_count in range(MAX_STEPS, -1, -1):
            gallery = _thinned(Gallery(caption, seed, [], strips), step_count)
            sizes = [_strip_bytes(strip, runs[strip.run].name) for strip in gallery.strips]
            if sum(sizes) <= budget:
                break
        fitting = []
        for strip, size in zip(gallery.strips, sizes, strict=True):
            if size <= budget:
                fitting.append(strip)
                budget -= size
        if fitting:
            shown.append(gallery._replace(strips=fitting))
        if step_count < MAX_STEPS:
            break
    return shown


def sheets(runs: list[RunRecord], budget: float) -> tuple[list[RunRecord], int]:
    """Return the runs whose contact sheets fit in `budget` bytes, and the bytes they take."""
    shown, total = [], 0
    for run in runs:
        if run.sheet:
            size = ROW_BYTES + _text_bytes(run.name) + _encoded_bytes(run.sheet)
            if total + size <= budget:
                shown.append(run)
                total += size
    return shown, total


def encoded(path: Path) -> str:
    return Markup(b64encode(path.read_bytes()).decode())


def _thinned(gallery: Gallery, step_count: int) -> Gallery:
    """Keep `step_count` steps, evenly spread from the first, and each strip's latest."""
    steps = sorted({step for strip in gallery.strips for step in strip.videos})
    if len(steps) > step_count:
        steps = [steps[n * (len(steps) - 1) // max(1, step_count - 1)] for n in range(step_count)]
    strips = []
    for strip in gallery.strips:
        kept = sorted(strip.videos.keys() & {*steps, max(strip.videos)})
        strips.append(strip._replace(videos={step: strip.videos[step] for step in kept}))
    return gallery._replace(steps=steps, strips=strips)


def _strip_bytes(strip: Strip, name: str) -> int:
    videos = sum(VIDEO_BYTES + _encoded_bytes(path) for path in strip.videos.values())
    return ROW_BYTES + _text_bytes(name + strip.variant) + videos


def _encoded_bytes(path: Path) -> int:
    return (path.stat().st_size + 2) // 3 * 4


def _text_bytes(text: str) -> int:
    return len(escape(text).encode(errors="replace"))
