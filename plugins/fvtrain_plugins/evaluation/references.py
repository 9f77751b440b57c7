"""Measures the videos that a model's are compared with, and caches that on disk."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fvtrain import Random, Role, Run, fingerprint
from fvtrain_plugins.api import Sampler, family_of, load_start, sampler_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.clips import read_clip
from fvtrain_plugins.data.footage import READER_VERSION, stated_size
from fvtrain_plugins.data.media_files import files_of
from fvtrain_plugins.data.pictures import Size
from fvtrain_plugins.data.video_frames import UnusableClip
from fvtrain_plugins.evaluation.cache import Cache
from fvtrain_plugins.evaluation.measuring import Measured, Measurer, Measures
from fvtrain_plugins.evaluation.sample_set import SampleSet, in_order, reports, turns
from fvtrain_plugins.sampling.finite import finite_pixels
from fvtrain_plugins.sampling.progress import progress

MAX_CROP = 0.5  # of a clip's picture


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

    def of_clips(
        self, clips: Sequence[Item], prompts: Sequence[str]
    ) -> tuple[Measured, dict[str, str]]:
        """Their captions are among `prompts`. Also returns why any cannot be used, by name."""
        number_of = {prompt: number for number, prompt in enumerate(prompts)}
        fps = family_of(self.run).codec.fps
        setting = [self.measurer.fingerprint(), video_shape(self.run), fps, READER_VERSION]
        measured, left_out = Measured(), {}
        with progress(self.run, "clips", len(clips)) as advance:
            for numbers in turns(self.run, len(clips), 1):
                own = None
                if reports(self.run, numbers):
                    own = numbers[0], self._of_clip(clips[numbers[0]], setting)
                for number, result in in_order(self.run, own):
                    if isinstance(result, str):
                        left_out[clips[number].name] = result
                    else:
                        measured.add(result, [number_of[clips[number].caption]])
                    advance(1)
        return measured, left_out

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
            # The embeddings and not the prompts, as another text encoder makes other videos.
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
        experts = [self._expert_setting(expert.role) for expert in solver.denoiser.experts]
        negative = _digest(sampler_of(run).negative) if solver.guidance != 1 else None
        sampling = list(solver.timesteps), solver.guidance, solver.denoiser.boundary, negative
        precision = str(run.compute_dtype), run.settings.precision.model_dump(mode="json")
        video = family.latent_shape, getattr(family.codec, "fps", None)
        return [experts, sampling, video, self._decoder_digest(), precision]

    def _expert_setting(self, role: Role) -> list[object]:
        start = load_start(self.run, role)
        config = getattr(start.blueprint.module, "config", None)
        entries = config.items() if isinstance(config, Mapping) else ()
        # diffusers keeps the folder's path and its own version under names with an underscore.
        public = {name: repr(value) for name, value in entries if not name.startswith("_")}
        return [fingerprint(start.merged(), self.run.ranks), public]

    @torch.no_grad()
    def _decoder_digest(self) -> str:
        """Of what it makes of fixed noise, as a codec's fingerprint covers only its encoder."""
        family = family_of(self.run)
        noise = Random("decoder").normal((1, *family.latent_shape))
        return _digest(finite_pixels(family.codec.decode(noise.to(self.run.device))))

    def _of_clip(self, clip: Item, setting: list[object]) -> Measures | str:
        """Or why it cannot be used."""
        assert clip.video is not None
        if not clip.caption:
            return clip.problem or "it has no caption"
        try:
            lost = stated_size(clip.video, clip.part).lost_to(Size(*video_shape(self.run)[1:]))
            if lost > MAX_CROP:
                return f"the crop to the videos' shape would take {lost:.0%} of its picture"
            key = [setting, [_file_digest(path) for path in files_of(clip.video)], clip.part]
            if measures := self.cache.read(key):
                return measures
            with self.run.region("evaluate"):
                fps = family_of(self.run).codec.fps
                pixels = read_clip(clip.video, video_shape(self.run), fps, clip.part)
        except OSError as error:
            return f"it cannot be read: {error.strerror}"
        except UnusableClip as reason:
            return str(reason)
        measures = self.measurer.measure(pixels[None])
        self.cache.write(key, measures)
        return measures


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.float().cpu().numpy().tobytes()).hexdigest()
