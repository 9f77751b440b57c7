"""The `validation` plugin: the same prompts and seeds, sampled as training goes on."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from fvtrain import Location, Options, Run, Service, UsageError, hookimpl, write_file
from fvtrain_plugins.api import (
    DATA,
    EMA,
    SAMPLER,
    Sampler,
    family_of,
    sampler_of,
    spaced_timesteps,
    trial_options,
)
from fvtrain_plugins.data import image_prompts
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.data.tables import MAX_PROMPT_CHARACTERS
from fvtrain_plugins.evaluation.data_samples import DataSamples
from fvtrain_plugins.evaluation.measuring import Measured
from fvtrain_plugins.evaluation.sample_set import Job, SampleSet, images_in, in_order, reports
from fvtrain_plugins.evaluation.scores_plugin import SCORES
from fvtrain_plugins.model.schedule import file_label
from fvtrain_plugins.protocols.data import require_text_and_images_alone
from fvtrain_plugins.sampling.finite import finite_pixels
from fvtrain_plugins.sampling.media import beside, write_video

INDEX = "videos.json"
TABLE = ("plugins", "validation")
MAX_VIDEOS = 100_000
Prompt = Annotated[str, Field(min_length=1, max_length=MAX_PROMPT_CHARACTERS)]


class Watch(Protocol):
    def summarise(self, video: Tensor) -> Any:
        """On the rank that has made `video`."""

    def review(self, run: Run, summaries: dict[str, list[Any]]) -> None:
        """On every rank, with all the summaries of each variant."""


VALIDATION = Service["Validation"]("validation")
WATCH = Service[Watch]("watch")


class Validation:
    """Writes videos into `samples/step_N/` and sends them to the loggers."""

    kind = "observer"
    provides = (VALIDATION,)
    needs = (SAMPLER,)
    writes = ("samples/step_*",)
    earlier_defaults: ClassVar = {"verbatim": True}

    class Options(Options):
        prompts: list[Prompt] = []
        """The prompts. Or give `path`, or `data_samples`."""
        images: list[Location] = []
        """The images that `prompts` start from: one for all, or one for each."""
        path: Location | None = None
        """A file of prompts, in any form that `plugins.prompts` reads."""
        verbatim: bool = False
        """Take each line or cell of `path` as one prompt, as `plugins.prompts.verbatim` does."""
        ignore_images: bool = False
        """Make the videos from text alone, though `path` names images or clips."""
        data_samples: PositiveInt | None = None
        """With no `prompts` or `path`: so many of the first update's prompts, with their images."""
        limit: PositiveInt | None = None
        """Take only the first so many prompts."""
        seeds: list[NonNegativeInt] = Field([0, 1], min_length=1)
        """Each prompt is sampled once for each."""
        every: PositiveInt = 50
        """Steps between validations. The last step has one too."""
        at_start: bool = True
        """Validate before the first step."""
        schedules: list[str] = []
        """Schedules over the training timesteps. With no `steps` either: as trained."""
        steps: list[Annotated[int, Field(gt=0, le=1000)]] = []
        """Step counts. Training's own count takes its timesteps; others are spaced evenly."""
        weights: Literal["ema", "raw"] = "ema"
        """`ema` takes raw weights where no average has started."""
        batch: Annotated[int, Field(gt=0, le=4096)] = 1
        """Videos that a rank makes at once."""

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if not (self.prompts or self.path or self.data_samples):
                raise ValueError("give prompts or path, or data_samples")
            if self.images and not self.prompts:
                raise ValueError("images go with prompts; a file names its own")
            if len(set(self.seeds)) < len(self.seeds):
                raise ValueError("seeds must differ")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reads_data = not (options.prompts or options.path)

    @hookimpl
    def check(self, run: Run) -> None:
        require_text_and_images_alone(run, "plugins.validation")
        options, sampler = self.options, sampler_of(run).sampler
        if self.reads_data:
            self._check_data(run)
        else:
            self._read_prompts(run)
            run.note_unused((*TABLE, "data_samples"), "prompts are given")
        if options.weights == "ema" and run.find(EMA) is None:
            run.note_unused((*TABLE, "weights"), "the recipe keeps no average")
        self.variants: dict[str, tuple[Sampler, str]] = {}
        schedules = options.schedules
        if not schedules and not options.steps:
            schedules = [sampler.default_schedule]
        for schedule in schedules:
            try:
                sampler.check_schedule(schedule)
            except UsageError as error:
                raise run.recipe.error((*TABLE, "schedules"), str(error)) from None
            self.variants[_name_of(schedule)] = sampler, schedule
        for count in options.steps:
            spaced = replace(
                sampler, timesteps=spaced_timesteps(count, sampler_of(run).options.shift)
            )
            own = sampler if count == len(sampler.timesteps) else spaced
            self.variants[f"{count}_steps"] = own, "F" * count

    def _check_data(self, run: Run) -> None:
        if run.find(DATA) is None:
            raise run.recipe.error((*TABLE, "data_samples"), "the recipe has no data")
        if run.find(SCORES):
            raise run.recipe.error(TABLE, "scores need held-out prompts: give prompts or path")

    def _read_prompts(self, run: Run) -> None:
        options = self.options
        given = image_prompts.pair_with_images(
            options.prompts, [image.path for image in options.images]
        )
        listed = []
        if options.path:
            file = PromptFile(options.path.path, options.verbatim)
            if options.ignore_images:
                listed = [image_prompts.PromptWithImages(prompt) for prompt in file.prompts]
            else:
                listed = image_prompts.prompts_in(
                    run, file, "plugins.validation.ignore_images = true"
                )
        asked = [*given, *listed][: options.limit]
        image_prompts.check(
            run, asked, "plugins.validation", "`images`, or a `path` with their columns"
        )
        prompts = [cue.prompt for cue in asked]
        if len(prompts) * len(options.seeds) > MAX_VIDEOS:
            problem = f"prompts × seeds may be at most {MAX_VIDEOS:,}; set `limit`"
            raise run.recipe.error(TABLE, problem)
        jobs = [Job(n, seed, n) for n, seed in product(range(len(prompts)), options.seeds)]
        self.samples = SampleSet(run, prompts, jobs, options.batch, images_in(run, asked))
        if scores := run.find(SCORES):
            try:
                scores.check_size(asked, len(jobs))
            except UsageError as error:
                raise run.recipe.error(TABLE, str(error)) from None

    @trial_options.impl
    def trial_options(self) -> dict[str, Any]:
        """One batch, after the last step, when the GPU is at its fullest."""
        return {"limit": self.options.batch, "seeds": self.options.seeds[:1], "at_start": False}

    @hookimpl(trylast=True)
    def setup(self, run: Run) -> None:
        """Encode now, because the data plugin may drop the text encoder."""
        options = self.options
        if self.reads_data:
            count = min(filter(None, (options.data_samples, options.limit)))
            self.samples = DataSamples(run, count, options.seeds, options.batch)
        else:
            self.samples.encode()
        if sampler_of(run).sampler.guidance != 1:
            _ = sampler_of(run).negative

    @hookimpl(trylast=True)
    def on_start(self, run: Run) -> None:
        if self.options.at_start and run.step == 0:
            run.metrics = {"student_step": 0}
            self._validate(run)
            run.call("log_metrics", metrics=run.metrics)

    @hookimpl(trylast=True)
    def after_step(self, run: Run) -> None:
        if run.step % self.options.every == 0 or run.step == run.settings.run.steps:
            self._validate(run)
            run.log_requested = True

    def own_videos(self, run: Run, sampler: Sampler, schedule: str) -> Iterator[tuple[int, Tensor]]:
        """This rank's share, by job number."""
        for numbers, videos in self._batches(run, sampler, schedule):
            yield from zip(numbers, videos, strict=True)

    def _batches(self, run: Run, sampler: Sampler, schedule: str) -> Iterator[tuple[range, Tensor]]:
        """One for each turn. It is empty if this rank has nothing to report."""
        for numbers in self.samples.turns():
            latents = self.samples.request(numbers).latents(sampler, schedule)
            if reports(run, numbers):
                yield numbers, finite_pixels(family_of(run).codec.decode(latents).cpu())
            else:
                yield range(0), torch.empty(0)

    def _validate(self, run: Run) -> None:
        folder = run.directory / "samples" / f"step_{run.step:05d}"
        ema = run.find(EMA) if self.options.weights == "ema" else None
        watch, scores, own = run.find(WATCH), run.find(SCORES), []
        measured = {variant: Measured() for variant in self.variants}
        with run.region("validation"), ema.applied(run) if ema else nullcontext():
            for variant, (sampler, schedule) in self.variants.items():
                for numbers, videos in self._batches(run, sampler, schedule):
                    for number, video in zip(numbers, videos, strict=True):
                        own.append(self._keep(run, folder, variant, number, video))
                    if scores:
                        found = None
                        if numbers:
                            images = self.samples.images_for(numbers)
                            found = numbers, scores.measurer.measure(videos, images)
                        for done, measures in in_order(run, found):
                            measured[variant].add(measures, self.samples.prompts_of(done))
        made = [each for part in run.ranks.gather(own) for each in part]
        order = list(self.variants)
        made.sort(key=lambda each: (order.index(each.entry["variant"]), each.entry["job"]))
        self._publish(run, folder, made)
        if scores:
            scores.prepare(self.samples)
            against = _name_of(sampler_of(run).sampler.full_schedule)
            for variant, row in scores.score(measured, against).items():
                run.metrics |= {f"scores/{variant}/{name}": value for name, value in row.items()}
        if watch:
            summaries: dict[str, list[Any]] = {variant: [] for variant in order}
            for each in made:
                summaries[each.entry["variant"]].append(each.summary)
            watch.review(run, summaries)

    def _keep(self, run: Run, folder: Path, variant: str, number: int, video: Tensor) -> "_Made":
        (prompt, seed, _), watch = self.samples.jobs[number], run.find(WATCH)
        name, caption = f"{variant}_prompt{prompt}_seed{seed}", self.samples.prompts[prompt]
        entry = {"name": name, "variant": variant, "job": number, "caption": caption}
        shown = beside(self.samples.images(prompt), video) if self.samples.images else video
        loss = _write(folder / f"{name}.mp4", shown, family_of(run).codec.fps, caption)
        return _Made(entry, watch.summarise(video) if watch else None, loss)

    def _publish(self, run: Run, folder: Path, made: list["_Made"]) -> None:
        entries = [each.entry for each in made if each.loss is None]
        losses = [each.loss for each in made if each.loss]
        if run.is_main:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                write_file(folder / INDEX, json.dumps(entries, indent=1))
            except OSError as error:
                losses.append(str(error))
        if losses:
            run.note(f"warning: {len(losses)} files of this validation are lost: {losses[0]}")
        for entry in entries:
            path, name = folder / f"{entry['name']}.mp4", f"validation/{entry['name']}"
            run.call("log_video", name=name, path=path, caption=entry["caption"])


class _Made(NamedTuple):
    entry: dict[str, Any]
    summary: Any  # for the collapse watch
    loss: str | None  # why its file could not be written


def _name_of(schedule: str) -> str:
    is_long_and_plain = len(schedule) > 8 and set(schedule) == {"F"}
    return f"{len(schedule)}_steps" if is_long_and_plain else file_label(schedule)


def _write(path: Path, video: Tensor, fps: float, caption: str) -> str | None:
    """A lost video must not end a run, so this returns what went wrong."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_video(path, video, fps, caption)
    except OSError as error:
        return str(error)
    return None
