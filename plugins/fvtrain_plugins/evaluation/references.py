"""Measures the videos that a model's are compared with, and caches that on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from fvtrain import Run, UsageError, fingerprint
from fvtrain_plugins.api import Sampler, family_of, load_start, sampler_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.clips import Item, UnusableClip, read_clip
from fvtrain_plugins.evaluation.measuring import Measured, Measurer, Measures
from fvtrain_plugins.evaluation.sample_set import SampleSet, in_order, reports, turns
from fvtrain_plugins.sampling.media import write_whole
from fvtrain_plugins.sampling.progress import progress

CACHE_VERSION = 1
CLIP_READER = 2  # raise it when `read_clip` gives other pixels for the same file


class Cache:
    """A file for each batch, named by all that it depends on, so an interrupted `eval` goes on."""

    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.failed = False

    def read(self, key: object) -> Measures | None:
        try:
            return {name: rows.clone() for name, rows in load_file(self._path(key)).items()}
        except (OSError, SafetensorError):  # absent or damaged: it is made again
            return None

    def write(self, key: object, measures: Measures) -> None:
        draft = self.folder / f".{uuid4().hex}.part"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(draft, save(measures))
            draft.replace(self._path(key))
        except OSError as error:
            if not self.failed:
                self.run.note(f"warning: reference features are not cached: {error}")
            self.failed = True

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(json.dumps([CACHE_VERSION, key]).encode()).hexdigest()
        return self.folder / f"{digest[:32]}.safetensors"


@dataclass
class References:
    """Call its methods on all ranks."""

    run: Run
    measurer: Measurer
    cache: Cache

    def of_teacher(self, solver: Sampler, sets: Sequence[SampleSet]) -> list[Measured]:
        setting = [self.measurer.fingerprint(), *self._teacher_setting(solver)]
        with progress(self.run, "teacher", sum(len(each.jobs) for each in sets)) as advance:
            return [self._of_set(solver, each, setting, advance) for each in sets]

    def of_clips(self, clips: Sequence[Item], prompts: Sequence[str]) -> Measured:
        """Their captions are among `prompts`. Clips that cannot be used are left out."""
        number_of = {prompt: number for number, prompt in enumerate(prompts)}
        fps = family_of(self.run).codec.fps
        setting = [self.measurer.fingerprint(), video_shape(self.run), fps, CLIP_READER]
        measured, skipped = Measured(), []
        with progress(self.run, "clips", len(clips)) as advance:
            for numbers in turns(self.run, len(clips), 1):
                own = None
                if reports(self.run, numbers):
                    own = numbers[0], self._of_clip(clips[numbers[0]], setting)
                for number, result in in_order(self.run, own):
                    if isinstance(result, str):
                        skipped.append(f"{clips[number].name}: {result}")
                    else:
                        measured.add(result, [number_of[clips[number].caption]])
                    advance(1)
        if skipped:
            self.run.note(f"warning: {len(skipped)} clips are left out, such as {skipped[0]}")
        if any(len(measured.prompts[first::2].unique()) < 2 for first in (0, 1)):
            raise UsageError(
                "a distance and its floor need four or more usable clips with different captions"
            )
        return measured

    def _of_set(
        self,
        solver: Sampler,
        samples: SampleSet,
        setting: list[object],
        advance: Callable[[int], None],
    ) -> Measured:
        run, measured = self.run, Measured()
        for numbers in samples.turns():
            request = samples.request(numbers)
            addresses = [job[1:] for job in samples.jobs_of(numbers)]
            key = [
                setting,
                addresses,
                *map(_digest, [request.text, *request.image_fields.values()]),
            ]
            own = self.cache.read(key) if reports(run, numbers) else None
            # A sharded teacher needs every rank, even those that have their share already.
            if any(run.ranks.gather(reports(run, numbers) and own is None)):
                with run.region("evaluate"):
                    latents = request.latents(solver, solver.default_schedule)
                if reports(run, numbers) and own is None:
                    videos = family_of(run).codec.decode(latents)
                    own = self.measurer.measure(videos, samples.images_for(numbers))
                    self.cache.write(key, own)
            for done, measures in in_order(run, (numbers, own) if own else None):
                measured.add(measures, samples.prompts_of(done))
                advance(len(done))
        return measured

    def _teacher_setting(self, solver: Sampler) -> list[object]:
        run, family = self.run, family_of(self.run)
        weights = [
            fingerprint(load_start(run, expert.role).merged(), run.ranks)
            for expert in solver.denoiser.experts
        ]
        negative = _digest(sampler_of(run).negative) if solver.guidance != 1 else None
        sampling = list(solver.timesteps), solver.guidance, solver.denoiser.boundary, negative
        precision = str(run.compute_dtype)
        return [weights, sampling, family.latent_shape, family.codec.fingerprint(), precision]

    def _of_clip(self, clip: Item, setting: list[object]) -> Measures | str:
        """Or why it cannot be used."""
        assert clip.video is not None
        if not clip.caption:
            return clip.problem or "it has no caption"
        try:
            with clip.video.open("rb") as file:
                key = [setting, hashlib.file_digest(file, "sha256").hexdigest()]
            if measures := self.cache.read(key):
                return measures
            with self.run.region("evaluate"):
                pixels = read_clip(clip.video, video_shape(self.run), family_of(self.run).codec.fps)
        except OSError as error:
            return f"it cannot be read: {error.strerror}"
        except UnusableClip as reason:
            return str(reason)
        measures = self.measurer.measure(pixels[None])
        self.cache.write(key, measures)
        return measures


def _digest(text: Tensor) -> str:
    """Of the embedding and not the prompt, as another text encoder makes other videos."""
    return hashlib.sha256(text.float().cpu().numpy().tobytes()).hexdigest()
