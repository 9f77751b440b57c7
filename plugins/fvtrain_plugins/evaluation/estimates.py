"""Scores with intervals. Videos of one prompt are not independent, so prompts are resampled."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.evaluation.score_rows import WITH_INTERVAL

RESAMPLES, COVERAGE = 400, 0.95
BLOCK_FRAMES = 256  # the kernel matrix is computed in blocks of this size


class Score(NamedTuple):
    value: float
    low: float
    high: float


def flattened(scores: Mapping[str, Score]) -> dict[str, float]:
    """Return each score as NAME, NAME_low and NAME_high."""
    return {
        name + suffix: number
        for name, estimate in scores.items()
        for suffix, number in zip(WITH_INTERVAL, estimate, strict=True)
    }


class Points(NamedTuple):
    features: Tensor  # [videos, frames, width] for a kernel distance
    prompts: Tensor  # [videos]: the number of each video's prompt


class Bootstrap:
    """Efron's percentile bootstrap. All scores get the same resamples."""

    def __init__(self, prompts: int, device: torch.device | str = "cpu") -> None:
        # How often each resample holds each prompt. The first row is the sample itself.
        self.counts = torch.ones(1 + RESAMPLES, prompts, dtype=torch.uint8)
        generator = torch.Generator().manual_seed(Random("bootstrap").bits())
        for row in self.counts[1:]:
            drawn = torch.randint(prompts, (prompts,), generator=generator)
            row.copy_(drawn.bincount(minlength=prompts))
        self.device = device

    def mean(self, values: Tensor, prompts: Tensor) -> Score:
        return _estimate(self._mean(values, prompts))

    def ratio(self, above: tuple[Tensor, Tensor], below: tuple[Tensor, Tensor]) -> Score:
        """Estimate the ratio of two means, each given as its values and their prompts."""
        return _estimate(self._mean(*above) / self._mean(*below))

    def kernel_distance(self, first: Points, second: Points) -> Score:
        """The unbiased MMD² of KID (Bińkowski et al., arXiv 1801.01401), over all frames.

        Pairs of frames that have the same prompt are left out of all three means.
        """
        within = self._mean_kernel(first, first) + self._mean_kernel(second, second)
        return _estimate(within - 2 * self._mean_kernel(first, second))

    def _mean(self, values: Tensor, prompts: Tensor) -> Tensor:
        size = self.counts.shape[1]
        sums = torch.stack([prompts.bincount(values.double(), size), prompts.bincount(None, size)])
        resampled = torch.stack([sums @ row.double() for row in self.counts])
        return resampled[:, 0] / resampled[:, 1]

    def _mean_kernel(self, first: Points, second: Points) -> Tensor:
        total = torch.zeros(len(self.counts), dtype=torch.float64, device=self.device)
        pairs = torch.zeros_like(total)
        for x, row_prompts, row_weights in self._blocks(first):
            for y, column_prompts, column_weights in self._blocks(second):
                products = torch.einsum("afd,bgd->abfg", x, y)
                kernel = (products / x.shape[2] + 1).pow(3).mean((2, 3))
                differ = (row_prompts[:, None] != column_prompts).to(kernel)
                total += (row_weights @ (kernel * differ) * column_weights).sum(1)
                pairs += (row_weights @ differ * column_weights).sum(1)
        return total / pairs

    def _blocks(self, points: Points) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield some videos' features, their prompts, and how often each resample holds each."""
        size = max(1, BLOCK_FRAMES // points.features.shape[1])
        for first in range(0, len(points.prompts), size):
            features, prompts = (column[first : first + size] for column in points)
            weights = self.counts[:, prompts].to(self.device).double()
            yield features.to(self.device).double(), prompts, weights


def _estimate(values: Tensor) -> Score:
    """Skip the resamples in which the score is undefined, such as one of a single prompt."""
    tails = values.new_tensor([1 - COVERAGE, 1 + COVERAGE]) / 2
    return Score(values[0].item(), *values[1:].nanquantile(tails).tolist())
