"""Scores videos of the glide world from their pixels alone."""

from functools import cache

import torch
from torch import Tensor

from fvtrain_plugins.evaluation.estimates import flattened
from fvtrain_plugins.nano import intervals, world
from fvtrain_plugins.nano.fitting import Templates, along_and_across
from fvtrain_plugins.nano.world import Scene

SHORTEST_TRAVEL = 0.6 * world.SLOWEST * (world.FRAMES - 1)
WIDEST_DRIFT = 0.5  # across the motion, over the travel along it
REAL_SPREAD = (world.SIZE - 1 - 2 * world.MARGIN) / 12**0.5


@cache
def _templates() -> Templates:
    axis = torch.arange(1.0, world.SIZE - 1.9, 0.2)
    return Templates(torch.cartesian_prod(axis, axis), world.draw, lambda offsets: offsets)


def measure(videos: Tensor, scenes: list[Scene]) -> Tensor:
    """Return [B, 3]: whether each video passes, its error, and where across its path it starts."""
    fit = _templates().fit(videos, scenes)
    along, across = along_and_across(fit.centres, scenes)
    travel, drift = along[:, -1] - along[:, 0], (across[:, -1] - across[:, 0]).abs()
    passed = fit.looks_right & (travel >= SHORTEST_TRAVEL) & (drift <= WIDEST_DRIFT * travel)
    return torch.stack([passed.float(), fit.error, across[:, 0]], dim=1)


def summarise(measures: Tensor, scenes: list[Scene]) -> dict[str, float]:
    """Return `pass`, `error` and `diversity`. `pass` alone would reward collapse."""
    groups = intervals.by_caption(measures, scenes)
    values = [column.mean().item() for column in measures.unbind(1)[:2]]
    starts = [group[:, 2:].contiguous() for group in groups]
    spread = torch.stack([start.var() for start in starts]).mean().sqrt()
    diversity = intervals.root_of_pair_mean(spread.item() / REAL_SPREAD, starts, _squared_length)
    return flattened(intervals.means(("pass", "error"), values, groups) | {"diversity": diversity})


def _squared_length(offsets: Tensor) -> Tensor:
    """Its mean over pairs of starts is twice their variance."""
    return offsets.double().square().sum(-1)
