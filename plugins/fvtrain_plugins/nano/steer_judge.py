"""Scores videos of the steer world from their pixels, and the keys that were pressed."""

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.evaluation.estimates import flattened
from fvtrain_plugins.nano import intervals, steer, swerve, swerve_judge
from fvtrain_plugins.nano.world import Scene

MEANS = ("obeys", "pass", "error")
HEADLINE = {
    "obeys": "the share of moves that follow the keys; a guess has 1/9",
    "pass": "the share of videos that keep the right shape and colour",
    "error": "against the ideal shape; 0 is best",
}


def controls(number: int, frames: int) -> dict[str, Tensor]:
    return {"actions": steer.draw_keys(Random("judged keys", number), frames)}


def measure(videos: Tensor, scenes: list[Scene], keys: Tensor) -> Tensor:
    """Return [B, 5]: the share of right moves, whether the shape is right, the error, the start."""
    fit = swerve_judge.templates().fit(videos, scenes)
    misses = swerve.shortest(fit.centres.diff(dim=1) - steer.moves(keys)).abs().amax(2)
    obeys = (misses <= swerve_judge.SLACK + 1e-3).float().mean(1)
    return torch.column_stack([obeys, fit.looks_right.float(), fit.error, fit.centres[:, 0]])


def summarise(measures: Tensor, scenes: list[Scene]) -> dict[str, float]:
    groups = intervals.by_caption(measures, scenes)
    scores = intervals.means(MEANS, measures[:, :3].mean(0).tolist(), groups)
    starts = [group[:, 3:] for group in groups]
    return flattened(scores | {"diversity": swerve_judge.diversity(starts)})
