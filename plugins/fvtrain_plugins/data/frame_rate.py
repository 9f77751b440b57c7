"""A model makes motion at the rate of the videos that it learned from, so its own play at that.

The rate is the fact `fps` of a run, and the key `fps` of an export. Everything that writes or
reads a video takes it from `codec.fps`.
"""

import json

from fvtrain import Run
from fvtrain_plugins.api import DATA, family_of
from fvtrain_plugins.weights.starts import EXPORT_RECIPE, Trained

FPS = "fps"


def play_at(run: Run, fps: float | None) -> dict[str, float]:
    """Give the run that rate, and return it as a fact for `check`. None leaves the model's own."""
    if fps is None:
        return {}
    codec = family_of(run).codec
    if getattr(codec, "fps", None) != fps:
        codec.fps = fps
    return {FPS: fps}


def stored_rate(trained: Trained) -> float | None:
    """None if it learned from no videos of a known rate."""
    if trained.checkpoint:
        facts = trained.checkpoint.state.get("facts", {})
    else:
        facts = json.loads((trained.path / EXPORT_RECIPE).read_bytes())
    fps: float | None = facts.get(FPS)
    return fps


def inherit_rate(run: Run, earlier: Trained | None) -> dict[str, float]:
    """`play_at` the rate of the run that the model comes from, unless the data has its own."""
    if getattr(run.find(DATA), "fps", None):
        return {}
    if run.resuming:
        return play_at(run, run.resuming.state["facts"].get(FPS))
    return play_at(run, stored_rate(earlier) if earlier else None)
