"""A model's videos play at the frame rate of the videos that it learned from.

The rate is the fact `fps` of a run, and the key `fps` of an export. Everything that writes or
reads a video takes it from `codec.fps`.
"""

import json

from fvtrain import Run
from fvtrain_plugins.api import DATA, family_of
from fvtrain_plugins.weights.starts import EXPORT_RECIPE, Trained

FPS = "fps"


def set_frame_rate(run: Run, fps: float | None) -> dict[str, float]:
    """Set the run's rate, and return it as a fact for `check`. None keeps the model's."""
    if fps is None:
        return {}
    codec = family_of(run).codec
    if getattr(codec, "fps", None) != fps:
        codec.fps = fps
    return {FPS: fps}


def stored_frame_rate(trained: Trained) -> float | None:
    """Return None if the model learned from no videos of a known rate."""
    if trained.checkpoint:
        facts = trained.checkpoint.state["facts"]
    else:
        facts = json.loads((trained.path / EXPORT_RECIPE).read_bytes())
    fps: float | None = facts.get(FPS)
    return fps


def inherit_rate(run: Run, earlier: Trained | None) -> dict[str, float]:
    """Take the rate of the run that the model comes from, unless the data has one."""
    if getattr(run.find(DATA), "fps", None):
        return {}
    if run.resuming:
        return set_frame_rate(run, run.resuming.state["facts"].get(FPS))
    return set_frame_rate(run, stored_frame_rate(earlier) if earlier else None)
