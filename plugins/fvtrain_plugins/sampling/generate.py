"""Makes and scores videos outside training. Nothing here draws on training's randomness."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fvtrain import Random, Run, UsageError
from fvtrain_plugins.models.family import family_of
from fvtrain_plugins.sampling.plugin import sampler_of
from fvtrain_plugins.sampling.sampler import Sampler
from fvtrain_plugins.sampling.spill import Spill

EVAL_BATCH = 120
EVAL_PIXELS = 2**20  # in a batch of more than one video


class Request:
    """Text with its noise. A sample depends on its seed and its number, not on its batch."""

    def __init__(self, run: Run, text: Tensor, addresses: Sequence[tuple[int, int]]) -> None:
        self.run, self.family, self.text = run, family_of(run), text.to(run.device)
        self.draws = [Random("sample", seed, number) for seed, number in addresses]
        self._noise: dict[str, Tensor] = {}

    @classmethod
    def of(cls, run: Run, prompts: Sequence[str], seed: int, first: int = 0) -> "Request":
        text = family_of(run).codec.encode_text(prompts)
        return cls(run, text, [(seed, first + index) for index in range(len(prompts))])

    def noise(self, purpose: str) -> Tensor:
        if purpose not in self._noise:
            # Drawn on the CPU, so that a seed means the same on every device.
            each = [draw.at(purpose).normal(self.family.latent_shape) for draw in self.draws]
            self._noise[purpose] = torch.stack(each).to(self.run.device)
        return self._noise[purpose]

    @torch.no_grad()
    def latents(self, sampler: Sampler, schedule: str) -> Tensor:
        negative = sampler_of(self.run).negative if sampler.guidance != 1 else None
        return sampler.generate(self.text, self.noise, schedule, negative=negative)

    @torch.no_grad()
    def videos(self, sampler: Sampler, schedule: str) -> Tensor:
        return self.family.codec.decode(self.latents(sampler, schedule)).cpu()


def usual_schedules(sampler: Sampler) -> list[str]:
    return list(dict.fromkeys(["F" * len(sampler.timesteps), sampler.default_schedule, "F"]))


def evaluate(
    run: Run, schedules: Sequence[str], samples: int, seed: int = 0
) -> dict[str, dict[str, float]]:
    """The judge's scores of each schedule on the same noise, and the seconds spent denoising."""
    judge, sampler = run.services["judge"], sampler_of(run).sampler
    if samples < 2 * len(judge.prompts):
        raise UsageError(
            f"diversity needs two samples per caption: at least {2 * len(judge.prompts)}"
        )
    prompts = [judge.prompts[index % len(judge.prompts)] for index in range(samples)]
    scorers = {schedule: _Scorer(judge) for schedule in schedules}
    paces: dict[str, list[float]] = {schedule: [] for schedule in schedules}
    family = family_of(run)
    pixels = math.prod(family.latent_shape[1:]) * math.prod(family.codec.stride)
    size = max(1, min(EVAL_BATCH, EVAL_PIXELS // pixels))
    # Schedules take turns, and the median batch counts, so a busy machine slows them alike.
    for first in range(0, samples, size):
        some = prompts[first : first + size]
        request = Request.of(run, some, seed, first)
        for index in range(len(sampler.timesteps) if sampler.solver == "renoise" else 1):
            request.noise(f"noise.{index}")
        for schedule in schedules:
            with run.region("evaluate"):
                started = time.perf_counter()
                latents = request.latents(sampler, schedule).cpu()
            paces[schedule].append((time.perf_counter() - started) / len(latents))
            scorers[schedule].add(family.codec.decode(latents.to(run.device)).cpu(), some)
    return {
        schedule: scorers[schedule].scores(prompts)
        | {"seconds": statistics.median(paces[schedule]) * samples}
        for schedule in schedules
    }


class _Scorer:
    """Gives a judge one batch at a time if it has `measure` and `summarise`.

    One that has only `score` gets all the videos at once, mapped from a temporary file.
    """

    def __init__(self, judge: Any) -> None:
        self.judge, self.kept, self.batches = judge, Spill(), 0
        self.measures = hasattr(judge, "measure")

    def add(self, videos: Tensor, prompts: Sequence[str]) -> None:
        self.kept[self.batches] = self.judge.measure(videos, prompts) if self.measures else videos
        self.batches += 1

    def scores(self, prompts: Sequence[str]) -> dict[str, float]:
        conclude = self.judge.summarise if self.measures else self.judge.score
        return dict(conclude(self.kept.joined(), prompts))


def score_table(rows: dict[str, dict[str, float]]) -> str:
    columns, width = list(next(iter(rows.values()))), max(map(len, rows))
    lines = [" " * width + "".join(f"{column:>11}" for column in columns)]
    for name, scores in rows.items():
        lines.append(f"{name:<{width}}" + "".join(f"{scores[column]:>11.3f}" for column in columns))
    return "\n".join(lines)
