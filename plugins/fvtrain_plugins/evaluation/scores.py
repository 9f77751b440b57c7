"""Samples a model with several schedules, and gives each its scores and its cost."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import TypeVar

from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import (
    IMAGE_JUDGE,
    JUDGE,
    ImageJudge,
    Judge,
    MeasuringJudge,
    Sampler,
    family_of,
    images_of,
    sampler_of,
)
from fvtrain_plugins.evaluation.cost import count_flops
from fvtrain_plugins.evaluation.measuring import Measured
from fvtrain_plugins.evaluation.sample_set import Images, SampleSet, in_order, reports
from fvtrain_plugins.evaluation.scoring import SCORES
from fvtrain_plugins.sampling.progress import progress
from fvtrain_plugins.sampling.spill import Spill

EVAL_BATCH = 120
EVAL_PIXELS = 2**20  # in a batch of more than one video

T = TypeVar("T")
Rows = dict[str, dict[str, float]]  # by schedule


def usual_schedules(sampler: Sampler) -> list[str]:
    return sampler.usual_schedules


def judge_of(run: Run) -> Judge | MeasuringJudge | ImageJudge | None:
    """The one that suits the recipe's videos."""
    images = images_of(run)
    return run.find(IMAGE_JUDGE) if images and images.count else run.find(JUDGE)


def judges_images(run: Run) -> Images | None:
    """One for each number, if the judge scores videos that start from an image."""
    judge = run.find(IMAGE_JUDGE)
    if judge is None or judge is not judge_of(run):
        return None
    return lambda number: judge.image(number)[:, None]


def evaluate(run: Run, schedules: Sequence[str], samples: int, seed: int = 0) -> Rows:
    """The judge's scores of each schedule on the same noise. Call it on all ranks."""
    judge, images = judge_of(run) or run.get(JUDGE), judges_images(run)
    if samples < 2 * len(judge.prompts):
        raise UsageError(
            f"diversity needs two samples per caption: at least {2 * len(judge.prompts)}"
        )
    prompts = list(islice(cycle(judge.prompts), samples))
    listed = prompts if images else judge.prompts  # every sample has an image of its own
    wanted = SampleSet.cycling(run, listed, samples, seed, batch_size(run), images)
    wanted.encode()
    kept = {schedule: Spill() for schedule in schedules}

    def measure(videos: Tensor, numbers: range) -> Tensor:
        own = prompts[numbers.start : numbers.stop]
        if (given := wanted.images_for(numbers)) is not None:
            return run.get(IMAGE_JUDGE).measure(videos.cpu(), own, given[:, :, 0])
        if isinstance(judge, MeasuringJudge):
            return judge.measure(videos.cpu(), own)
        return videos.cpu()

    def keep(schedule: str, numbers: range, measures: Tensor) -> None:
        kept[schedule][numbers] = measures

    costs = _sample(wanted, schedules, measure, keep)
    score = judge.summarise if isinstance(judge, MeasuringJudge | ImageJudge) else judge.score
    return {each: dict(score(kept[each].joined(), prompts)) | costs[each] for each in schedules}


def evaluate_by_features(wanted: SampleSet, schedules: Sequence[str], against: str) -> Rows:
    """The scores of `plugins.scores`, and then its reference's own. Call it on all ranks."""
    run, made = wanted.run, {schedule: Measured() for schedule in schedules}
    scores = run.get(SCORES)
    wanted.encode()
    if release := getattr(family_of(run).codec, "release_text_encoder", None):
        release()
    scores.prepare(wanted)
    costs = _sample(
        wanted,
        schedules,
        lambda videos, numbers: scores.measurer.measure(videos, wanted.images_for(numbers)),
        lambda schedule, numbers, rows: made[schedule].add(rows, wanted.prompts_of(numbers)),
    )
    return {name: row | costs.get(name, {}) for name, row in scores.score(made, against).items()}


def batch_size(run: Run) -> int:
    family = family_of(run)
    pixels = math.prod(family.latent_shape[1:]) * math.prod(family.codec.stride)
    return max(1, min(EVAL_BATCH, EVAL_PIXELS // pixels))


def _sample(
    wanted: SampleSet,
    schedules: Sequence[str],
    measure: Callable[[Tensor, range], T],
    keep: Callable[[str, range, T], None],
) -> Rows:
    """`measure` each batch on the rank that makes it, and `keep` the result on all, in order.

    Returns the TFLOP of one sample, and the seconds that denoising them all takes on one rank.
    """
    run = wanted.run
    sampler, codec = sampler_of(run).sampler, family_of(run).codec
    paces: dict[str, list[float]] = {schedule: [] for schedule in schedules}
    with progress(run, "sampling", len(wanted.jobs) * len(schedules)) as advance:
        # Schedules take turns, and the median batch counts, so a busy machine slows them alike.
        for numbers in wanted.turns():
            request = wanted.request(numbers)
            for schedule in schedules:
                request.draw_for(sampler, schedule)  # now, so that no time includes the draws
                with run.region("evaluate"):
                    started = time.perf_counter()
                    latents = request.latents(sampler, schedule).cpu()
                pace, own = (time.perf_counter() - started) / len(latents), None
                if reports(run, numbers):
                    own = numbers, pace, measure(codec.decode(latents.to(run.device)), numbers)
                for done, pace, measures in in_order(run, own):
                    paces[schedule].append(pace)
                    keep(schedule, done, measures)
                    advance(len(done))
    one = wanted.request(next(wanted.turns())[:1])
    return {
        schedule: {
            "tflop": count_flops(run, partial(one.latents, sampler, schedule)) / 1e12,
            "seconds": statistics.median(paces[schedule]) * len(wanted.jobs),
        }
        for schedule in schedules
    }


def score_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    """A line for each row. With intervals, which need the width, a line for each score."""
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    scores = [name for name in names if not name.endswith(("_low", "_high"))]
    cells = [["", *scores]]
    cells += [[label, *(_cell(row, name) for name in scores)] for label, row in rows.items()]
    if scores != names:
        cells = [list(line) for line in zip(*cells, strict=True)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        label.ljust(first)
        + "".join(cell.rjust(max(11, width + 2)) for cell, width in zip(rest, widths, strict=True))
        for label, *rest in cells
    )


def _cell(row: Mapping[str, float], name: str) -> str:
    if name not in row:
        return ""
    if f"{name}_low" in row:
        return f"{row[name]:.3g} ({row[f'{name}_low']:.3g} to {row[f'{name}_high']:.3g})"
    if name == "tflop":
        return f"{row[name]:.4g}"
    return f"{row[name]:.{4 if abs(row[name]) < 0.1 else 3}f}"
