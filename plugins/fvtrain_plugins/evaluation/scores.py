"""Samples a model with several schedules, and gives each its scores and its cost."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import IMAGE_JUDGE, JUDGE, Control, family_of, images_of, sampler_of
from fvtrain_plugins.evaluation.cost import count_flops
from fvtrain_plugins.evaluation.measuring import Measured
from fvtrain_plugins.evaluation.sample_set import Controls, Images, SampleSet, cycling_specs
from fvtrain_plugins.evaluation.score_rows import END, HIGH, LOW, with_drift, without_intervals
from fvtrain_plugins.evaluation.scores_plugin import SCORES
from fvtrain_plugins.evaluation.sharing import gather_results, has_results
from fvtrain_plugins.model.services import ImageJudge, Judge
from fvtrain_plugins.protocols.data import control_names
from fvtrain_plugins.sampling.finite import finite_pixels
from fvtrain_plugins.sampling.long_video import LongVideo, clip_frames
from fvtrain_plugins.sampling.progress import progress
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.spill import Spill

EVAL_BATCH = 120
EVAL_PIXELS = 2**20  # in a batch of more than one video
TABLE_WIDTH = 120  # characters

T = TypeVar("T")
Rows = dict[str, dict[str, float]]  # by schedule


def judge_of(run: Run) -> Judge | ImageJudge | None:
    """Return the judge for the recipe's videos: those from an image, or those from text."""
    images = images_of(run)
    judge = run.find(IMAGE_JUDGE) if images and images.count else run.find(JUDGE)
    if judge and not (hasattr(judge, "measure") and hasattr(judge, "summarise")):
        raise UsageError(
            f"the judge {type(judge).__name__} needs `measure(videos, prompts)`, which gives a row "
            "of numbers for each video, and `summarise(rows, prompts)`, which gives the scores"
        )
    needed = {control.name for control in Control.all_of(run) if control.rest is None}
    return None if needed - _controls_of(judge, 0, 1).keys() else judge


def _controls_of(judge: Any, number: int, frames: int) -> dict[str, Tensor]:
    """A judge may have `controls`, which gives each sample's rows or pictures by name."""
    draw = getattr(judge, "controls", None)
    return draw(number, frames) if draw else {}


def controls_of_judge(run: Run, frames: int | None = None) -> Controls | None:
    """Return the judge's controls that the model takes. It is judged by the others too."""
    judge, taken = judge_of(run), set(control_names(run))
    if not taken & _controls_of(judge, 0, 1).keys():
        return None

    def controls(number: int) -> dict[str, Tensor]:
        drawn = _controls_of(judge, number, frames or clip_frames(run))
        return {name: values for name, values in drawn.items() if name in taken}

    return controls


def images_of_judge(run: Run) -> Images | None:
    """Return the judge's image for each sample number, if the videos start from one."""
    judge = run.find(IMAGE_JUDGE)
    if judge is None or judge is not judge_of(run):
        return None
    return lambda number: judge.image(number)[:, None]


def check_samples(judge: Judge | ImageJudge, samples: int) -> None:
    if samples < 2 * len(judge.prompts):
        raise UsageError(
            f"diversity needs two samples per caption: at least {2 * len(judge.prompts)}"
        )


def evaluate(
    run: Run, schedules: Sequence[str], samples: int, seed: int = 0, frames: int | None = None
) -> Rows:
    """Return the judge's scores of each schedule on the same noise. Call it on all ranks.

    With `frames`, a schedule's row scores the videos' start, and two more their end and drift.
    """
    judge, images = judge_of(run) or run.get(JUDGE), images_of_judge(run)
    check_samples(judge, samples)
    prompts = list(islice(cycle(judge.prompts), samples))
    controls = controls_of_judge(run, frames)
    distinct = prompts if images or controls else judge.prompts  # those differ for every sample
    specs = cycling_specs(len(distinct), samples, seed)
    sample_set = SampleSet(run, distinct, specs, batch_size(run), images, controls, frames)
    sample_set.encode()
    kept = {label: Spill() for schedule in schedules for label in _labels(schedule, frames)}

    def measure(videos: Tensor, numbers: range, is_end: bool) -> Tensor:
        captions, videos = prompts[numbers.start : numbers.stop], finite_pixels(videos)
        further: list[Any] = []
        if (first_images := sample_set.images_for(numbers)) is not None:
            further.append(first_images[:, :, 0])
        length = videos.shape[2]
        drawn = [_controls_of(judge, number, frames or length) for number in numbers]
        if drawn[0]:
            shown = slice(-length, None) if is_end else slice(length)
            further.append(
                {name: torch.stack([d[name][shown] for d in drawn]) for name in drawn[0]}
            )
        return judge.measure(videos.cpu(), captions, *further)

    def keep(label: str, numbers: range, measures: Tensor) -> None:
        kept[label][numbers] = measures

    costs = _sample(sample_set, schedules, frames, measure, keep)
    rows = {label: dict(judge.summarise(spill.joined(), prompts)) for label, spill in kept.items()}
    return {label: row | costs.get(label, {}) for label, row in with_drift(rows).items()}


def evaluate_by_features(
    samples: SampleSet, schedules: Sequence[str], against: str, frames: int | None = None
) -> Rows:
    """Return the scores of `plugins.scores`, and last the reference's. Call it on all ranks."""
    run, scores = samples.run, samples.run.get(SCORES)
    measured = {label: Measured() for schedule in schedules for label in _labels(schedule, frames)}
    samples.encode()
    if release := getattr(family_of(run).codec, "release_text_encoder", None):
        release()
    scores.prepare(samples)
    costs = _sample(
        samples,
        schedules,
        frames,
        lambda videos, numbers, _: scores.measurer.measure(videos, samples.images_for(numbers)),
        lambda label, numbers, rows: measured[label].add(rows, samples.prompts_of(numbers)),
    )
    rows = with_drift(scores.score(measured, against))
    return {label: row | costs.get(label, {}) for label, row in rows.items()}


def _labels(schedule: str, frames: int | None) -> list[str]:
    return [schedule] if frames is None else [schedule, schedule + END]


def batch_size(run: Run) -> int:
    family = family_of(run)
    pixels = math.prod(family.latent_shape[1:]) * math.prod(family.codec.stride)
    return max(1, min(EVAL_BATCH, EVAL_PIXELS // pixels))


def _sample(
    samples: SampleSet,
    schedules: Sequence[str],
    frames: int | None,
    measure: Callable[[Tensor, range, bool], T],
    keep: Callable[[str, range, T], None],
) -> Rows:
    """`measure` each batch on the rank that makes it, and `keep` the result on all, in order.

    `measure` is also told whether the pixels are a long video's end.
    Returns the TFLOP of one sample, and the seconds that denoising them all takes on one rank.
    """
    run, sampler = samples.run, sampler_of(samples.run).sampler
    long = LongVideo(run, frames) if frames else None
    paces: dict[str, list[float]] = {schedule: [] for schedule in schedules}
    with progress(run, "sampling", len(samples.specs) * len(schedules)) as advance:
        # Schedules take turns, and the median batch counts, so a busy machine slows them alike.
        for numbers in samples.rank_batches():
            request = samples.request(numbers)
            for schedule in schedules:
                request.draw_noise(sampler, schedule)  # now, so that no time includes the draws
                with run.region("evaluate"):
                    seconds, clips = _clips(request, schedule, long, has_results(run, numbers))
                local = None
                if has_results(run, numbers):
                    measured = [
                        measure(clip, numbers, index > 0) for index, clip in enumerate(clips)
                    ]
                    local = numbers, seconds / len(numbers), measured
                for done, pace, measured in gather_results(run, local):
                    paces[schedule].append(pace)
                    for label, measures in zip(_labels(schedule, frames), measured, strict=True):
                        keep(label, done, measures)
                    advance(len(done))
    single = samples.request(next(samples.rank_batches())[:1])
    return {
        schedule: {
            "tflop": count_flops(run, partial(_denoise, single, schedule, long)) / 1e12,
            "seconds": statistics.median(paces[schedule]) * len(samples.specs),
        }
        for schedule in schedules
    }


def _denoise(request: Request, schedule: str, long: LongVideo | None) -> None:
    if long:
        deque(long.latents(request, schedule), maxlen=0)
    else:
        request.latents(sampler_of(request.run).sampler, schedule)


def _clips(
    request: Request, schedule: str, long: LongVideo | None, reports: bool
) -> tuple[float, list[Tensor]]:
    """Return the seconds spent denoising, and the pixels that are scored."""
    if not reports:  # the other ranks need this one to denoise, but not to decode
        _denoise(request, schedule, long)
        return 0.0, []
    if long:
        return _start_and_end(long, request, schedule)
    run, started = request.run, time.perf_counter()
    latents = request.latents(sampler_of(run).sampler, schedule).cpu()
    seconds = time.perf_counter() - started
    return seconds, [family_of(run).codec.decode(latents.to(run.device))]


@torch.no_grad()
def _start_and_end(video: LongVideo, request: Request, schedule: str) -> tuple[float, list[Tensor]]:
    """Return the seconds spent denoising, and the pixels of the first and the last clip."""
    length, decode = clip_frames(video.run), video.decoder()
    start: list[Tensor] = []
    end: list[Tensor] = []
    seconds, began, made = 0.0, time.perf_counter(), 0
    for chunk in video.latents(request, schedule):
        chunk.cpu()  # waits for the device
        seconds += time.perf_counter() - began
        pixels = decode(chunk).unbind(2)
        pixels, made = pixels[: video.frames - made], made + len(pixels)
        start, end = [*start, *pixels][:length], [*end, *pixels][-length:]
        began = time.perf_counter()
    return seconds, [torch.stack(frames, dim=2) for frames in (start, end)]


def score_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    """Format a line for each row, above its intervals, or if that is too wide, for each score."""
    scores = without_intervals(dict.fromkeys(name for row in rows.values() for name in row))
    by_row = [["", *scores]]
    for label, row in rows.items():
        by_row.append([label, *(as_text(row, name) for name in scores)])
        if any(intervals := [_interval(row, name) for name in scores]):
            by_row.append(["  95%", *intervals])
    if len(by_row) == 1 + len(rows):
        return aligned(by_row)
    by_score = [["", *rows]]
    by_score += [[name, *(_with_interval(row, name) for row in rows.values())] for name in scores]
    tables = map(aligned, (by_row, by_score))
    return min(tables, key=lambda table: max(TABLE_WIDTH, *map(len, table.splitlines())))


def aligned(cells: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        label.ljust(first)
        + "".join(cell.rjust(max(11, width + 2)) for cell, width in zip(rest, widths, strict=True))
        for label, *rest in cells
    )


def as_text(row: Mapping[str, float], name: str) -> str:
    if name not in row:
        return ""
    if name == "tflop":
        return f"{row[name]:.4g}"
    return f"{row[name]:.{4 if abs(row[name]) < 0.1 else 3}f}"


def _interval(row: Mapping[str, float], name: str) -> str:
    return f"{as_text(row, name + LOW)}..{as_text(row, name + HIGH)}" if name + LOW in row else ""


def _with_interval(row: Mapping[str, float], name: str) -> str:
    if name + LOW not in row:
        return as_text(row, name)
    return f"{row[name]:.3g} ({row[name + LOW]:.3g} to {row[name + HIGH]:.3g})"
