"""The `validation` plugin: the same prompts and seeds, sampled as training goes on."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from fvtrain import Location, Options, Run, Service, UsageError, hookimpl
from fvtrain_plugins.api import (
    EMA,
    SAMPLER,
    Sampler,
    family_of,
    require_text_alone,
    sampler_of,
    spaced_timesteps,
)
from fvtrain_plugins.data.prompt_files import MAX_PROMPT_CHARACTERS, read_prompts
from fvtrain_plugins.data.prompts import padded, without_padding
from fvtrain_plugins.sampling.media import write_video, write_whole
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.spill import Spill

INDEX = "videos.json"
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

    class Options(Options):
        prompts: list[Prompt] = []
        """The prompts. Or give `path`."""
        path: Location | None = None
        """A file of prompts, in any form that `plugins.prompts` reads."""
        limit: PositiveInt | None = None
        """Take only the first so many prompts."""
        seeds: list[NonNegativeInt] = Field([0, 1], min_length=1)
        """Each prompt is sampled once for each."""
        every: PositiveInt = 50
        """Steps between validations. The last step has one too."""
        at_start: bool = True
        """Validate before the first step."""
        schedules: list[str] = []
        """F/P schedules over the training timesteps. With no `steps` either: as trained."""
        steps: list[Annotated[int, Field(gt=0, le=1000)]] = []
        """Step counts. Training's own count takes its timesteps; others are spaced evenly."""
        weights: Literal["ema", "raw"] = "ema"
        """`ema` takes raw weights where no average has started."""
        batch: Annotated[int, Field(gt=0, le=4096)] = 1
        """Videos that a rank makes at once."""

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if not self.prompts and self.path is None:
                raise ValueError("give prompts or path")
            if len(set(self.seeds)) < len(self.seeds):
                raise ValueError("seeds must differ")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        require_text_alone(run, "plugins.validation")
        options, sampler = self.options, sampler_of(run).sampler
        listed = read_prompts(options.path.path) if options.path else []
        self.prompts = [*options.prompts, *listed][: options.limit]
        if len(self.prompts) * len(options.seeds) > MAX_VIDEOS:
            problem = f"prompts × seeds may be at most {MAX_VIDEOS:,}; set `limit`"
            raise run.recipe.error(("plugins", "validation"), problem)
        self.jobs = list(product(range(len(self.prompts)), options.seeds))
        self.variants: dict[str, tuple[Sampler, str]] = {}
        schedules = options.schedules
        if not schedules and not options.steps:
            schedules = [sampler.default_schedule]
        for schedule in schedules:
            try:
                sampler.check_schedule(schedule)
            except UsageError as error:
                raise run.recipe.error(("plugins", "validation", "schedules"), str(error)) from None
            name = schedule if len(schedule) <= 8 or "P" in schedule else f"{len(schedule)}_steps"
            self.variants[name] = sampler, schedule
        for count in options.steps:
            spaced = replace(
                sampler, timesteps=spaced_timesteps(count, sampler_of(run).options.shift)
            )
            own = sampler if count == len(sampler.timesteps) else spaced
            self.variants[f"{count}_steps"] = own, "F" * count

    @hookimpl(trylast=True)
    def setup(self, run: Run) -> None:
        """Encode now, because the data plugin may drop the text encoder."""
        self.text, codec = Spill(), family_of(run).codec
        for prompt in sorted({prompt for _, jobs in self._turns(run) for prompt, _ in jobs}):
            with run.region("encode_prompt"):
                self.text[prompt] = without_padding(codec.encode_text([self.prompts[prompt]])[0])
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
        codec, leads = family_of(run).codec, run.ranks.rank % run.ranks.sequence == 0
        for numbers, jobs in self._turns(run):
            text = torch.stack(
                [padded(self.text[prompt], codec.text_shape[0]) for prompt, _ in jobs]
            )
            request = Request(run, text, [(seed, prompt) for prompt, seed in jobs])
            latents = request.latents(sampler, schedule)
            if numbers and leads:
                yield from zip(numbers, codec.decode(latents).cpu(), strict=True)

    def _turns(self, run: Run) -> Iterator[tuple[range, list[tuple[int, int]]]]:
        """Sharding needs all ranks to take as many turns, so one with no job repeats the first."""
        size = self.options.batch
        for turn in range(0, len(self.jobs), size * run.ranks.data_ranks):
            first = turn + run.ranks.data_rank * size
            numbers = range(first, min(first + size, len(self.jobs)))
            yield numbers, [self.jobs[number] for number in numbers] or self.jobs[:1]

    def _validate(self, run: Run) -> None:
        folder = run.directory / "samples" / f"step_{run.step:05d}"
        ema = run.find(EMA) if self.options.weights == "ema" else None
        watch, own = run.find(WATCH), []
        with run.region("validation"), ema.applied(run) if ema else nullcontext():
            for variant, (sampler, schedule) in self.variants.items():
                for number, video in self.own_videos(run, sampler, schedule):
                    prompt, seed = self.jobs[number]
                    name, caption = f"{variant}_prompt{prompt}_seed{seed}", self.prompts[prompt]
                    entry = {"name": name, "variant": variant, "job": number, "caption": caption}
                    loss = _write(folder / f"{name}.mp4", video, family_of(run).codec.fps, caption)
                    own.append(_Made(entry, watch.summarise(video) if watch else None, loss))
        made = [each for part in run.ranks.gather(own) for each in part]
        order = list(self.variants)
        made.sort(key=lambda each: (order.index(each.entry["variant"]), each.entry["job"]))
        self._publish(run, folder, made)
        if watch:
            summaries: dict[str, list[Any]] = {variant: [] for variant in order}
            for each in made:
                summaries[each.entry["variant"]].append(each.summary)
            watch.review(run, summaries)

    def _publish(self, run: Run, folder: Path, made: list["_Made"]) -> None:
        entries = [each.entry for each in made if each.loss is None]
        losses = [each.loss for each in made if each.loss]
        if run.is_main:
            try:
                write_whole(folder / INDEX, json.dumps(entries, indent=1).encode())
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


def _write(path: Path, video: Tensor, fps: float, caption: str) -> str | None:
    """A lost video must not end a run, so this returns what went wrong."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_video(path, video, fps, caption)
    except OSError as error:
        return str(error)
    return None
