"""Lays out validation videos so that one prompt and seed can be compared across runs and steps."""

import re
from base64 import b64encode
from pathlib import Path
from typing import NamedTuple

from fvtrain_plugins.report.runs import RunRecord

NAME = re.compile(r"(?P<variant>.*)_prompt\d+_seed(?P<seed>\d+)")


class Strip(NamedTuple):
    run: int
    variant: str  # a schedule, or a number of steps
    videos: dict[int, str]  # in base64, by step


class Gallery(NamedTuple):
    caption: str
    seed: str
    steps: list[int]
    strips: list[Strip]


def galleries(runs: list[RunRecord], most_steps: int, room: float) -> tuple[list[Gallery], int]:
    """As many as fill `room` bytes, and how many are left out."""
    found: dict[tuple[str, str], list[tuple[int, str, dict[int, Path]]]] = {}
    for number, run in enumerate(runs):
        for (name, caption), files in run.videos.items():
            parts = NAME.fullmatch(name)
            variant, seed = parts.groups() if parts else (name, "")
            found.setdefault((caption, seed), []).append((number, variant, files))
    shown = []
    for (caption, seed), members in found.items():
        steps, strips = _steps_to_show([files for *_, files in members], most_steps), []
        for number, variant, files in members:
            paths = {step: files[step] for step in steps if step in files}
            strips.append(Strip(number, variant, {step: encoded(paths[step]) for step in paths}))
            room -= sum(path.stat().st_size for path in paths.values())
        shown.append(Gallery(caption, seed, steps, strips))
        if room < 0:
            break
    return shown, len(found) - len(shown)


def _steps_to_show(strips: list[dict[int, Path]], most: int) -> list[int]:
    """Evenly spread, with the first, and with every run's last."""
    steps = sorted({step for files in strips for step in files})
    if len(steps) <= most:
        return steps
    spread = {steps[n * (len(steps) - 1) // (most - 1)] for n in range(most)}
    return sorted(spread | {max(files) for files in strips})


def encoded(path: Path) -> str:
    return b64encode(path.read_bytes()).decode()
