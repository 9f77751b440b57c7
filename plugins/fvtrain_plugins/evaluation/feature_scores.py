"""The scores of a set of videos, from their measures. `docs/evaluation.md` defines each."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fvtrain_plugins.evaluation.estimates import Bootstrap, Points, Score
from fvtrain_plugins.evaluation.measuring import DETAILS, IMAGE_SCORES, Measured

VIDEOS_AT_ONCE = 64
DISTANCES = {"kernel_distance": "appearance", "kernel_distance_of_changes": "changes"}


def against_reference(
    bootstrap: Bootstrap, videos: Measured, reference: Measured
) -> dict[str, Score]:
    return _compared(
        bootstrap, lambda name: [Points(side[name], side.prompts) for side in (videos, reference)]
    )


def between_halves(bootstrap: Bootstrap, clips: Measured) -> dict[str, Score]:
    """Return the floor for real clips, which have no second set of seeds to compare with."""
    return _compared(
        bootstrap, lambda name: [Points(clips[name][n::2], clips.prompts[n::2]) for n in (0, 1)]
    )


def _compared(bootstrap: Bootstrap, sides: Callable[[str], list[Points]]) -> dict[str, Score]:
    """`sides` gives a measure of the videos, and then of their reference."""
    scores = {name: bootstrap.kernel_distance(*sides(column)) for name, column in DISTANCES.items()}
    return scores | {name: bootstrap.ratio(*sides(name)) for name in DETAILS}


def paired_distance(bootstrap: Bootstrap, videos: Measured, twins: Measured) -> Score:
    """Return the distance to `twins` of the same noise, relative to that between two seeds."""
    features, paired = videos["appearance"], twins["appearance"]
    same_noise = _batched(_frame_distance, features, paired)
    first, second = _seed_pairs(twins.prompts)
    other_noise = _batched(lambda a, b: _frame_distance(paired[a], paired[b]), first, second)
    return bootstrap.ratio((same_noise, videos.prompts), (other_noise, twins.prompts[first]))


def reference_free_scores(
    bootstrap: Bootstrap, videos: Measured, prompt_features: Tensor | None
) -> dict[str, Score]:
    features, prompts, scores = videos["appearance"], videos.prompts, {}
    first, second = _seed_pairs(prompts)
    if len(first):
        distance = _batched(
            lambda a, b: 1 - cosine_similarity(features[a].mean(1), features[b].mean(1)),
            first,
            second,
        )
        scores["diversity"] = bootstrap.mean(distance, prompts[first])
    scores["motion"] = bootstrap.mean(videos["motion"], prompts)
    scores["consistency"] = bootstrap.mean(_batched(_consistency, features), prompts)
    if prompt_features is not None:
        embedded = videos["language"]
        match = _batched(lambda rows, ids: (rows * prompt_features[ids]).sum(1), embedded, prompts)
        best = _batched(lambda rows: (rows @ prompt_features.T).argmax(1), embedded)
        _, text_of = prompt_features.unique(dim=0, return_inverse=True)  # images may share a prompt
        scores["prompt_match"] = bootstrap.mean(match, prompts)
        scores["prompt_first"] = bootstrap.mean(text_of[best] == text_of[prompts], prompts)
    for name in IMAGE_SCORES:
        if name in videos:
            scores[name] = bootstrap.mean(videos[name], prompts)
    return scores


def _frame_distance(first: Tensor, second: Tensor) -> Tensor:
    return (1 - cosine_similarity(first.double(), second.double(), dim=2)).clamp(min=0).mean(1)


def _consistency(features: Tensor) -> Tensor:
    later = features[:, 1:]
    to_previous = cosine_similarity(later, features[:, :-1], dim=2).clamp(min=0)
    to_first = cosine_similarity(later, features[:, :1], dim=2).clamp(min=0)
    return (to_previous + to_first).mean(1) / 2


def _seed_pairs(prompts: Tensor) -> tuple[Tensor, Tensor]:
    """Pair each video with the next four of its prompt: all pairs, for up to five seeds."""
    order = prompts.argsort(stable=True)
    first = torch.cat([order[:-gap] for gap in range(1, 5)])
    second = torch.cat([order[gap:] for gap in range(1, 5)])
    is_pair = prompts[first] == prompts[second]
    return first[is_pair], second[is_pair]


def _batched(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    parts = zip(*(tensor.split(VIDEOS_AT_ONCE) for tensor in tensors), strict=True)
    return torch.cat([function(*part) for part in parts])
