"""A judge's scores of a model's videos."""

import math
import statistics
import time
from collections.abc import Sequence

from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import JUDGE, Judge, MeasuringJudge, Sampler, family_of, sampler_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.spill import Spill

EVAL_BATCH = 120
EVAL_PIXELS = 2**20  # in a batch of more than one video


def usual_schedules(sampler: Sampler) -> list[str]:
    return list(dict.fromkeys(["F" * len(sampler.timesteps), sampler.default_schedule, "F"]))


def evaluate(
    run: Run, schedules: Sequence[str], samples: int, seed: int = 0
) -> dict[str, dict[str, float]]:
    """The judge's scores of each schedule on the same noise, and the seconds spent denoising."""
    judge, sampler = run.get(JUDGE), sampler_of(run).sampler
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
        draws = len(sampler.timesteps) if sampler.solver == "renoise" else 1
        for index in range(draws):  # now, so that no schedule's time includes them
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
    """Keeps what a judge needs of each batch, in a temporary file."""

    def __init__(self, judge: Judge | MeasuringJudge) -> None:
        self.judge, self.kept, self.batches = judge, Spill(), 0

    def add(self, videos: Tensor, prompts: Sequence[str]) -> None:
        if isinstance(self.judge, MeasuringJudge):
            self.kept[self.batches] = self.judge.measure(videos, prompts)
        else:
            self.kept[self.batches] = videos
        self.batches += 1

    def scores(self, prompts: Sequence[str]) -> dict[str, float]:
        if isinstance(self.judge, MeasuringJudge):
            return dict(self.judge.summarise(self.kept.joined(), prompts))
        return dict(self.judge.score(self.kept.joined(), prompts))


def score_table(rows: dict[str, dict[str, float]]) -> str:
    columns, width = list(next(iter(rows.values()))), max(map(len, rows))
    lines = [" " * width + "".join(f"{column:>11}" for column in columns)]
    for name, scores in rows.items():
        lines.append(f"{name:<{width}}" + "".join(f"{scores[column]:>11.3f}" for column in columns))
    return "\n".join(lines)
