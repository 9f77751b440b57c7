"""The scores of `eval`, against their formulas."""

from itertools import combinations, product

import numpy as np
import pytest
import torch

from fvtrain_plugins.evaluation import estimates, feature_scores
from fvtrain_plugins.evaluation.estimates import Bootstrap, Points
from fvtrain_plugins.evaluation.measuring import Measured, Measurer


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def kid(first, second):
    """From lists of (feature, prompt), a pair at a time."""

    def mean(left, right):
        pairs = product(left, right)
        return np.mean([(a @ b / len(a) + 1) ** 3 for (a, p), (b, q) in pairs if p != q])

    return mean(first, first) + mean(second, second) - 2 * mean(first, second)


def frames_of(points, counts):
    return [
        (frame, prompt)
        for video, prompt in zip(
            points.features.double().numpy(), points.prompts.tolist(), strict=True
        )
        for frame in video
        for _ in range(counts[prompt])
    ]


def test_the_kernel_distance_and_its_interval_match_the_formula(monkeypatch):
    monkeypatch.setattr(estimates, "BLOCK_FRAMES", 6)
    monkeypatch.setattr(estimates, "RESAMPLES", 20)
    first = Points(normal(0, 11, 2, 5), torch.arange(11) % 8)
    second = Points(normal(1, 8, 3, 5) + 0.5, torch.arange(8).flip(0))
    bootstrap = Bootstrap(8)
    actual = bootstrap.kernel_distance(first, second)
    whole, *resampled = (
        kid(frames_of(first, counts), frames_of(second, counts))
        for counts in bootstrap.counts.tolist()
    )
    assert bootstrap.counts[0].tolist() == [1] * 8 and (bootstrap.counts.sum(1) == 8).all()
    assert actual.value == pytest.approx(whole, rel=1e-10)
    assert [actual.low, actual.high] == pytest.approx(np.quantile(resampled, [0.025, 0.975]))


def test_intervals_cover_the_truth_although_a_prompts_videos_are_alike():
    prompts, covered = torch.arange(200) % 40, 0
    bootstrap = Bootstrap(40)
    for seed in range(100):
        values = normal(seed, 40)[prompts] + 0.1 * normal(-seed, 200)
        _, low, high = bootstrap.mean(values, prompts)
        covered += low < 0 < high
    assert 86 <= covered < 100


def measured(appearance, prompts, **more):
    videos = Measured()
    rows = {"appearance": appearance, "motion": torch.ones(len(prompts)), **more}
    for part in (slice(4), slice(4, None)):
        videos.add({name: item[part] for name, item in rows.items()}, prompts[part])
    return videos


def cosine(a, b):
    return float(a @ b / a.norm() / b.norm())


def test_the_other_scores_match_their_formulas():
    prompts, own, twins = [0, 1, 2] * 3, normal(0, 9, 3, 4) + 1, normal(1, 9, 3, 4)
    seen, texts = normal(2, 9, 6), normal(3, 3, 6)
    videos, bootstrap = measured(own, prompts, language=seen), Bootstrap(3)
    actual = feature_scores.reference_free_scores(bootstrap, videos, texts)
    actual["paired"] = feature_scores.paired_distance(bootstrap, videos, measured(twins, prompts))

    def apart(first, second):
        return np.mean([1 - cosine(a, b) for a, b in zip(first, second, strict=True)])

    seeds = [(i, j) for i, j in combinations(range(9), 2) if prompts[i] == prompts[j]]
    expected = {
        "diversity": np.mean([1 - cosine(own[i].mean(0), own[j].mean(0)) for i, j in seeds]),
        "motion": 1,
        "consistency": np.mean(
            [max(0, cosine(v[i], v[j])) for v in own for i in (1, 2) for j in (0, i - 1)]
        ),
        "prompt_match": np.mean([seen[i] @ texts[prompts[i]] for i in range(9)]),
        "prompt_first": np.mean([(texts @ seen[i]).argmax() == prompts[i] for i in range(9)]),
        "paired": np.mean([apart(own[i], twins[i]) for i in range(9)])
        / np.mean([apart(twins[i], twins[j]) for i, j in seeds]),
    }
    assert {name: item.value for name, item in actual.items()} == pytest.approx(expected, rel=1e-5)


class Pixels:
    def of_frames(self, frames):
        return frames.flatten(1)


def details(videos, reference):
    sides = Measured(), Measured()
    for side, pixels in zip(sides, (videos, reference), strict=True):
        side.add(Measurer(Pixels(), None, 3, torch.device("cpu")).measure(pixels), range(8))
    scores = feature_scores.against_reference(Bootstrap(8), *sides)
    return [scores[name].value for name in ("detail", "detail_of_changes")]


def grain(seed, still=0.1, fresh=0.1):
    """Over a smooth picture that fades in."""
    picture = torch.linspace(-0.2, 0.2, 32) * torch.linspace(0, 1, 9)[:, None, None]
    shape = (8, 3, 9, 32, 32)
    return picture + still * normal(seed, *shape)[:, :, :1] + fresh * normal(-seed, *shape)


@pytest.mark.parametrize(
    ("still", "fresh", "expected"),
    [(0.1, 0.1, [1, 1]), (0, 0, [0, 0]), (0.02**0.5, 0, [1, 0]), (0, 0.02**0.5, [1, 2])],
    ids=["alike", "erased", "frozen", "flickering"],
)
def test_detail_is_the_grains_variance_over_the_references(still, fresh, expected):
    assert details(grain(1, still, fresh), grain(2)) == pytest.approx(expected, abs=0.04)


def test_the_detail_of_changes_is_between_adjacent_frames_and_not_the_scored_ones():
    held = grain(1)[:, :, [0, 0, 1, 1, 1, 2, 2, 2, 2]]
    assert details(held, grain(2)) == pytest.approx([1, 0], abs=0.04)


def test_frames_are_evenly_spaced_and_motion_is_on_pixels_from_0_to_1():
    fading = torch.linspace(-1, 1, 9).view(1, 1, 9, 1, 1).expand(1, 3, 9, 64, 64)
    measures = Measurer(Pixels(), None, 3, torch.device("cpu")).measure(fading)
    assert measures["appearance"][0, :, 0].tolist() == [-1, 0, 1]
    assert measures["motion"].item() == 0.5
