"""Makes a dataset's rows from prompts, with the teacher's videos in place of clips."""

from collections.abc import Iterator
from typing import Any, cast

import torch

from fvtrain import Run, fingerprint
from fvtrain_plugins.api import family_of, load_start, sampler_of
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.evaluation.scores import batch_size
from fvtrain_plugins.evaluation.teacher import TeacherOptions, teacher_sampler
from fvtrain_plugins.preprocessing.encoding import Losses, Row, text_columns
from fvtrain_plugins.preprocessing.writer import MODELS
from fvtrain_plugins.protocols.family import InvertibleCodec
from fvtrain_plugins.sampling.request import Request


class TeacherRows:
    """Latents are stored as the teacher made them, with no trip through pixels."""

    def __init__(self, run: Run, options: TeacherOptions, per_prompt: int, seed: int) -> None:
        self.run, self.options, self.per_prompt, self.seed = run, options, per_prompt, seed
        self.solver = teacher_sampler(run, options)
        self.codec, self.shape = family_of(run).codec, video_shape(run)

    def record(self) -> dict[str, Any]:
        """All that decides the videos, so that a job cannot be resumed with anything else."""
        starts = (load_start(self.run, expert.role) for expert in self.solver.denoiser.experts)
        return self.options.model_dump(mode="json") | {
            "teacher": [fingerprint(start.merged(), self.run.ranks) for start in starts],
            "negative_prompt": sampler_of(self.run).negative_prompt,
            "samples_per_prompt": self.per_prompt,
            "seed": self.seed,
            MODELS: {
                "boundary": self.solver.denoiser.boundary,
                "precision": self.run.settings.precision.model_dump_json(exclude_defaults=True),
            },
        }

    def rows(self, item: Item, number: int, losses: Losses) -> Iterator[Row]:
        text, (frames, height, width) = self.codec.encode_text([item.caption]), self.shape
        losses.note_long_caption(self.codec, item)
        shared = text_columns(item.caption, text[0]) | {
            "file_name": "",
            "media_type": "video",
            "height": height,
            "width": width,
            "num_frames": family_of(self.run).latent_shape[1],
            "duration_sec": frames / self.codec.fps,
            "fps": self.codec.fps,
        }
        for batch in torch.arange(self.per_prompt).split(batch_size(self.run)):
            addresses = [(f"dataset.{self.seed}.{number}", own) for own in batch.tolist()]
            request = Request(self.run, text.expand(len(batch), -1, -1), addresses)
            latents = request.latents(self.solver, self.solver.default_schedule)
            raw = cast(InvertibleCodec, self.codec).denormalise(latents)
            for own, video in zip(batch.tolist(), raw, strict=True):
                subject = f"the prompt '{item.caption:.60}'"
                packed = columns.pack_finite("vae_latent", video, "the teacher", subject)
                yield {"id": f"{number}_{own}"} | shared | packed
