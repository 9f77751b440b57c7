"""Scores videos of the swerve world, of any length, from their pixels alone."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from fvtrain_plugins.evaluation.estimates import Score, flattened
from fvtrain_plugins.nano import intervals, swerve
from fvtrain_plugins.nano.fitting import Templates, along_and_across
from fvtrain_plugins.nano.swerve import CHUNK_FRAMES, SPEED
from fvtrain_plugins.nano.world import SIZE, Scene

FEWEST_FRAMES = CHUNK_FRAMES + 1
SLACK = 0.8  # pixels by which a right move may be off, on either axis
SLOWEST = 0.6 * SPEED  # of a video that passes, on average, both forwards and sideways
NEARNESS = 2.0  # pixels: the deviation of the Gaussian that measures how near two starts are
MEANS = ("pass", "error", "moves", "turns")  # of the first measures


@cache
def templates() -> Templates:
    axis = torch.arange(0.0, SIZE, 0.2)
    return Templates(torch.cartesian_prod(axis, axis), swerve.draw, swerve.shortest)


def measure(videos: Tensor, scenes: list[Scene]) -> Tensor:
    """Return [B, 6]: whether each video passes, its error, moves, turns, and where it starts."""
    fit, frames = templates().fit(videos, scenes), videos.shape[2]
    along, across = along_and_across(swerve.shortest(fit.centres.diff(dim=1)), scenes)
    # No move leads into the first frame, and the last chunk may be cut short.
    by_chunk = pad(across, (1, -frames % CHUNK_FRAMES)).unflatten(1, (-1, CHUNK_FRAMES))
    sides = torch.where(by_chunk.sum(2) < 0, -1.0, 1.0)
    sideways = across * sides.repeat_interleave(CHUNK_FRAMES, 1)[:, 1:frames]

    is_right = torch.maximum((along - SPEED).abs(), (sideways - SPEED).abs()) <= SLACK + 1e-3
    passed = fit.looks_right & (along.mean(1) >= SLOWEST) & (sideways.mean(1) >= SLOWEST)
    turns = (sides.diff(dim=1) != 0).float().mean(1)
    columns = [passed.float(), fit.error, is_right.float().mean(1), turns]
    return torch.column_stack([*columns, fit.centres[:, 0]])


def summarise(measures: Tensor, scenes: list[Scene]) -> dict[str, float]:
    groups = intervals.by_caption(measures, scenes)
    scores = intervals.means(MEANS, measures[:, :4].mean(0).tolist(), groups)
    starts = [group[:, 4:] for group in groups]
    scores["diversity"] = diversity(starts)
    return flattened({name: scores[name] for name in (*MEANS[:2], "diversity", *MEANS[2:])})


def diversity(starts: list[Tensor]) -> Score:
    return intervals.root_of_pair_mean(_covered(starts), starts, _gaussian)


def _covered(starts: list[Tensor]) -> float:
    """Return the side of the area that a caption's starts cover, over the torus's side.

    The area comes from how often two starts are near. A variance would be fooled by a few places
    that lie far apart.
    """
    nearness, pairs = 0.0, 0
    for group in starts:
        for count, block, counts in intervals.kernel_blocks(group, _gaussian):
            nearness += float(count @ block @ counts)
        nearness -= len(group)  # each start with itself
        pairs += len(group) * (len(group) - 1)
    if not pairs:
        return float("nan")
    real_nearness = _gaussian(templates().centres).mean().item()
    return float((real_nearness * pairs / nearness) ** 0.5)


def _gaussian(offsets: Tensor) -> Tensor:
    return torch.exp(-swerve.shortest(offsets.double()).square().sum(-1) / (2 * NEARNESS**2))
