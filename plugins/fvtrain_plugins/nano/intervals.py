"""95% intervals for the judges' scores.

Every evaluation takes all of a judge's captions, so only the noise is drawn. The independent unit
is the video, and differences between captions add no uncertainty.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist, fmean

import torch
from torch import Tensor

from fvtrain_plugins.evaluation.estimates import COVERAGE, Score
from fvtrain_plugins.nano.world import Scene

Kernel = Callable[[Tensor], Tensor]  # of the offsets [..., axes] between two points
JACKKNIFE_PARTS = 20


def by_caption(measures: Tensor, captions: Sequence[Scene] | Sequence[str]) -> list[Tensor]:
    """Return each caption's rows, in the captions' sorted order."""
    numbers = defaultdict(list)
    for number, caption in enumerate(captions):
        numbers[caption].append(number)
    return [measures[rows] for _, rows in sorted(numbers.items())]


def means(
    names: Sequence[str], values: Sequence[float], groups: Sequence[Tensor]
) -> dict[str, Score]:
    """Give intervals to the means of the first columns. All but `error` are shares."""
    return {
        name: (_positive_mean if name == "error" else _share)(value, [g[:, n] for g in groups])
        for n, (name, value) in enumerate(zip(names, values, strict=True))
    }


def root_of_pair_mean(value: float, groups: Sequence[Tensor], kernel: Kernel) -> Score:
    """For a `value` that goes as the ±1/2 power of `kernel`'s mean over each caption's pairs."""
    if min(map(len, groups)) < 2:
        return Score(value, math.nan, math.nan)
    pair_means, variances = zip(*(_pair_mean(group, kernel) for group in groups), strict=True)
    variance, quantile = sum(variances) / len(groups) ** 2, _t_quantile(_freedom(groups))
    if not variance > 0:  # too few videos; the spread between captions is an upper bound
        variance, quantile = _variance_of_mean([torch.tensor(pair_means)])
    mean = fmean(pair_means)
    return _on_log_scale(value, quantile * math.sqrt(variance) / mean / 2 if mean else 0.0)


def jackknife(
    score: Callable[[Tensor], dict[str, float]], groups: Sequence[Tensor]
) -> dict[str, Score]:
    """For positive scores of all the rows together. It leaves out one part of them at a time."""
    rows, parts = torch.cat([*groups]), min(JACKKNIFE_PARTS, *map(len, groups))
    if len(rows) < 2:
        return dict.fromkeys(score(rows.expand(2, -1)), Score(math.nan, math.nan, math.nan))
    values = score(rows)
    if parts < 2 or len(rows) < 4:
        return {name: Score(value, math.nan, math.nan) for name, value in values.items()}
    # Every part has its share of each caption.
    part_of = torch.cat([torch.arange(len(group)) % parts for group in groups])
    without = [score(rows[part_of != part]) for part in range(parts)]
    scores = {}
    for name, value in values.items():
        spread = torch.tensor([others[name] for others in without]).std(correction=0).item()
        radius = _t_quantile(parts - 1) * math.sqrt(parts - 1) * spread
        scores[name] = Score(value, max(value - radius, 0.0), value + radius)
    return scores


def kernel_blocks(points: Tensor, kernel: Kernel) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield rows of the kernel matrix of the distinct `points`, between how often each occurs."""
    places, counts = points.unique(dim=0, return_counts=True)  # at most one per template
    for place, count in zip(places.split(256), counts.split(256), strict=True):
        yield count.double(), kernel(place[:, None] - places), counts.double()


def _share(value: float, groups: Sequence[Tensor]) -> Score:
    """For a mean of numbers in [0, 1]: Wilson's interval, which has a width even at 0 and 1."""
    variance, quantile = _variance_of_mean(groups)
    size = value * (1 - value) / variance if variance and 0 < value < 1 else sum(map(len, groups))
    pull = quantile**2 / size
    centre = (value + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return Score(
        value, min(max(centre - radius, 0.0), value), max(min(centre + radius, 1.0), value)
    )


def _positive_mean(value: float, groups: Sequence[Tensor]) -> Score:
    variance, quantile = _variance_of_mean(groups)
    return _on_log_scale(value, quantile * math.sqrt(variance) / value if value else 0.0)


def _pair_mean(points: Tensor, kernel: Kernel) -> tuple[float, float]:
    """Return the U-statistic, and the unbiased estimate of its variance, which takes four points.

    A bootstrap would pair a point with its own copy, and so find too little diversity.
    """
    n, itself = len(points), kernel(torch.zeros_like(points[0])).item()
    total, row_squares, squares = 0.0, 0.0, -n * itself**2
    for count, block, counts in kernel_blocks(points, kernel):
        rows = block @ counts - itself
        total += float(count @ rows)
        row_squares += float(count @ rows.square())
        squares += float(count @ block.square() @ counts)
    mean = total / math.perm(n, 2)
    if n < 4:
        return mean, math.nan
    return mean, mean**2 - (total**2 - 4 * row_squares + 2 * squares) / math.perm(n, 4)


def _variance_of_mean(groups: Sequence[Tensor]) -> tuple[float, float]:
    """Return the variance of a stratified mean, and how many deviations the interval spans."""
    if min(map(len, groups)) < 2:
        return math.nan, math.nan
    variance = sum(len(group) * group.double().var().item() for group in groups)
    return variance / sum(map(len, groups)) ** 2, _t_quantile(_freedom(groups))


def _freedom(groups: Sequence[Tensor]) -> int:
    return sum(map(len, groups)) - len(groups)


def _t_quantile(freedom: int) -> float:
    """Student's, from Abramowitz and Stegun 26.7.5: within 2% from four degrees of freedom."""
    z = NormalDist().inv_cdf((1 + COVERAGE) / 2)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _on_log_scale(value: float, radius: float) -> Score:
    """These scores are positive, and their rare values are the high ones."""
    return Score(value, value * math.exp(-radius), value * math.exp(radius))
