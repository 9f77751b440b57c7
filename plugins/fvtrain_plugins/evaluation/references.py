"""Measures the reference videos, which are the teacher's or real clips, and caches that on disk."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fvtrain import Random, Role, Run, fingerprint
from fvtrain_plugins.api import Sampler, family_of, load_start, negative_for
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.digests import file_sha256
from fvtrain_plugins.data.media_files import UnusableClip, files_of
from fvtrain_plugins.data.sizes import Size
from fvtrain_plugins.evaluation.cache import ReferenceCache
from fvtrain_plugins.evaluation.measuring import Measured, Measurer, Measures
from fvtrain_plugins.evaluation.sample_set import SampleSet
from fvtrain_plugins.evaluation.sharing import gather_results, has_results, rank_batches
from fvtrain_plugins.sampling.finite import finite_pixels
from fvtrain_plugins.sampling.progress import progress

MAX_CROP = 0.5  # of a clip's picture


@dataclass
class References:
    """Call its methods on all ranks."""

    run: Run
    measurer: Measurer
    cache: ReferenceCache

    def of_teacher(self, solver: Sampler, sets: Sequence[SampleSet]) -> list[Measured]:
        setting = [self.measurer.fingerprint(), *self._teacher_setting(solver)]
        with progress(self.run, "teacher", sum(len(samples.specs) for samples in sets)) as advance:
            return [self._measure_set(solver, samples, setting, advance) for samples in sets]

    def of_clips(
        self, clips: Sequence[Item], prompts: Sequence[str]
    ) -> tuple[Measured, dict[str, str]]:
        """Measure clips whose captions are among `prompts`. Also return why any was left out."""
        from fvtrain_plugins.data.footage import READER_VERSION

        number_of = {prompt: number for number, prompt in enumerate(prompts)}
        fps = family_of(self.run).codec.fps
        setting = [self.measurer.fingerprint(), video_shape(self.run), fps, READER_VERSION]
        measured, left_out = Measured(), {}
        with progress(self.run, "clips", len(clips)) as advance:
            for numbers in rank_batches(self.run, len(clips), 1):
                local = None
                if has_results(self.run, numbers):
                    local = numbers[0], self._measure_clip(clips[numbers[0]], setting)
                for number, result in gather_results(self.run, local):
                    if isinstance(result, str):
                        left_out[clips[number].name] = result
                    else:
                        measured.add(result, [number_of[clips[number].caption]])
                    advance(1)
        return measured, left_out

    def _measure_set(
        self,
        solver: Sampler,
        samples: SampleSet,
        setting: list[object],
        advance: Callable[[int], None],
    ) -> Measured:
        run, measured = self.run, Measured()
        for numbers in samples.rank_batches():
            request = samples.request(numbers)
            addresses = [spec[1:] for spec in samples.specs_of(numbers)]
            # The embeddings and not the prompts, as another text encoder makes other videos.
            conditions = [request.text, *request.fields.values()]
            key = [setting, addresses, *map(_digest, conditions)]
            local = self.cache.read(key) if has_results(run, numbers) else None
            # A sharded teacher needs every rank, even those that have their share already.
            if any(run.ranks.gather(has_results(run, numbers) and local is None)):
                with run.region("evaluate"):
                    latents = request.latents(solver, solver.default_schedule)
                if has_results(run, numbers) and local is None:
                    videos = family_of(run).codec.decode(latents)
                    local = self.measurer.measure(videos, samples.images_for(numbers))
                    self.cache.write(key, local)
            for done, measures in gather_results(run, (numbers, local) if local else None):
                measured.add(measures, samples.prompts_of(done))
                advance(len(done))
        return measured

    def _teacher_setting(self, solver: Sampler) -> list[object]:
        run, family = self.run, family_of(self.run)
        experts = [self._expert_setting(expert.role) for expert in solver.denoiser.experts]
        text = negative_for(run, solver.guidance)
        negative = None if text is None else _digest(text)
        sampling = list(solver.timesteps), solver.guidance, solver.denoiser.boundary, negative
        precision = str(run.compute_dtype), run.settings.precision.model_dump(mode="json")
        video = family.latent_shape, getattr(family.codec, "fps", None)
        return [experts, sampling, video, run.ranks.on_main(self._decoder_digest), precision]

    def _expert_setting(self, role: Role) -> list[object]:
        start = load_start(self.run, role)
        config = getattr(start.blueprint.module, "config", None)
        entries = config.items() if isinstance(config, Mapping) else ()
        # diffusers keeps the folder's path and its own version under names with an underscore.
        public = {name: repr(value) for name, value in entries if not name.startswith("_")}
        return [fingerprint(start.merged(), self.run.ranks), public]

    @torch.no_grad()
    def _decoder_digest(self) -> str:
        """Digest the decoding of fixed noise, as a codec's fingerprint covers only its encoder."""
        family = family_of(self.run)
        noise = Random("decoder").normal((1, *family.latent_shape))
        return _digest(finite_pixels(family.codec.decode(noise.to(self.run.device))))

    def _measure_clip(self, clip: Item, setting: list[object]) -> Measures | str:
        """Return the clip's measures, or the reason why it cannot be used."""
        from fvtrain_plugins.data.footage import read_clip, stated_size

        assert clip.video is not None
        if not clip.caption:
            return clip.problem or "it has no caption"
        try:
            lost = stated_size(clip.video, clip.part).lost_to(Size(*video_shape(self.run)[1:]))
            if lost > MAX_CROP:
                return f"the crop to the videos' shape would take {lost:.0%} of its picture"
            key = [setting, [file_sha256(path) for path in files_of(clip.video)], clip.part]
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


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.float().cpu().numpy().tobytes()).hexdigest()
