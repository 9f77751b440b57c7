"""Scores videos of the weave world: the shape as in swerve, and the texture against its law."""

import torch
from torch import Tensor

from fvtrain_plugins.evaluation.estimates import flattened
from fvtrain_plugins.nano import intervals, swerve_judge, weave
from fvtrain_plugins.nano.weave import PLACES, STILL_SHARE
from fvtrain_plugins.nano.world import Scene

# What a video with no texture adds to `distance`: about what one step of Full loses against four.
TEXTURE_WEIGHT = 0.05
HEADLINE = {
    "distance": "from real videos, in shape and texture; 0 is best",
    "texture": "fine detail, against real videos'; 1 is best",
    "moves": "the share of the shape's moves that are right",
    "diversity": "the spread of its starting places; 1 is best",
}
ERROR, STRENGTHS = 1, 6  # the columns of the shape's error, and of the first strength


def measure(videos: Tensor, scenes: list[Scene]) -> Tensor:
    """Return swerve's measures of all that is not texture, and then the texture's strengths."""
    videos = videos.float().cpu()
    strengths = weave.strengths_in(videos, scenes)
    shapes = swerve_judge.measure(videos - weave.background(scenes, strengths), scenes)
    return torch.cat([shapes, strengths.flatten(1)], dim=1)


def summarise(measures: Tensor, scenes: list[Scene]) -> dict[str, float]:
    scores = intervals.jackknife(_scores, intervals.by_caption(measures, scenes))
    parts = {name: scores.pop(name) for name in ("texture_still", "texture_fresh")}
    shapes = swerve_judge.summarise(measures[:, :STRENGTHS], scenes)
    return flattened(scores) | shapes | flattened(parts)


def _scores(measures: Tensor) -> dict[str, float]:
    strengths = measures[:, STRENGTHS:].double().unflatten(1, (-1, PLACES))
    frames = strengths.shape[1]
    # About each place's mean, so that one pattern in every video does not count as texture.
    deviations = strengths - strengths.mean(0)
    covariance = torch.einsum("bfn,bgn->fg", deviations, deviations) / PLACES / (len(strengths) - 1)
    variance = covariance.diagonal().mean().item()
    still = (covariance.sum().item() - frames * variance) / (frames * (frames - 1))
    return {
        "distance": measures[:, ERROR].mean().item() + TEXTURE_WEIGHT * _from_the_law(strengths),
        "texture": variance,
        "texture_still": max(still, 0.0) / STILL_SHARE,
        "texture_fresh": (variance - still) / (1 - STILL_SHARE),
    }


def _from_the_law(strengths: Tensor) -> float:
    """Return the Fréchet distance over frames or over places, whichever is larger.

    Each is a lower bound on the distance over both, which would take many times the samples.
    """
    frames = strengths.shape[1]
    in_time = STILL_SHARE + (1 - STILL_SHARE) * torch.eye(frames).double()
    return max(
        _frechet(strengths.transpose(1, 2).flatten(0, 1), in_time),
        _frechet(strengths.flatten(0, 1), torch.eye(PLACES).double()),
    )


def _frechet(points: Tensor, covariance: Tensor) -> float:
    """Return the squared distance of `points` [N, D] from N(0, covariance), over D."""
    if not points.isfinite().all():
        return float("nan")
    found, root = points.T.cov(correction=0), torch.linalg.cholesky(covariance)
    shared = torch.linalg.eigvalsh(root.T @ found @ root).clamp(min=0).sqrt().sum()
    total = points.mean(0).square().sum() + found.trace() + covariance.trace() - 2 * shared
    return float(total) / len(covariance)
