"""`fvtrain teacher-videos` as a function: a dataset with the teacher's videos in place of clips."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import ValidationError

from fvtrain import Run, UsageError, fingerprint
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.training.threads import using_threads
from fvtrain_plugins.api import (
    family_of,
    load_start,
    require_of_codec,
    require_text_alone,
    sampler_of,
)
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.dataset_folder import MODELS
from fvtrain_plugins.data.prompt_files import read_prompts
from fvtrain_plugins.evaluation.scores import batch_size
from fvtrain_plugins.model.teacher import TeacherOptions, teacher_options, teacher_sampler
from fvtrain_plugins.preprocessing import migrations
from fvtrain_plugins.preprocessing.encoding import Omissions, Row, pack_finite, text_columns
from fvtrain_plugins.preprocessing.job import run_job
from fvtrain_plugins.preprocessing.writer import DatasetWriter
from fvtrain_plugins.protocols.family import InvertibleCodec
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import load_alone, open_role


def make_teacher_videos(
    source: str,
    prompts: Path,
    output: Path,
    *,
    limit: int | None = None,
    samples_per_prompt: int = 1,
    seed: int = 0,
    steps: int | None = None,
    shift: float | None = None,
    guidance: float | Sequence[float] | None = None,
    overrides: Sequence[str] = (),
) -> None:
    """Write this rank's share of the dataset. The command's help describes the arguments."""
    items = [Item(prompt) for prompt in read_prompts(prompts.expanduser())[:limit]]
    run, teacher = open_role("teacher-videos", source, False, overrides, "teacher")
    output = output.expanduser()
    refuse_idle_gpus(run.settings.run.device)
    require_text_alone(run, "teacher-videos")
    require_of_codec(run, "teacher-videos", "encode_text", "denormalise", "fingerprint", "fps")
    if guidance is None:
        guidance = migrations.old_teacher_guidance(output)
    options = _solver_options(run, steps=steps, shift=shift, guidance=guidance)
    maker = TeacherRows(run, options, samples_per_prompt, seed)
    writer = DatasetWriter(items, maker.codec, maker.shape, maker.codec.fps, output, maker=maker)
    with using_threads(run.settings.run.threads):
        run_job(writer, prepare=lambda: load_alone(run, teacher))


def _solver_options(run: Run, **flags: object) -> TeacherOptions:
    chosen = {f"teacher_{name}": value for name, value in flags.items() if value is not None}
    try:
        return teacher_options(run, **chosen)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).removeprefix("teacher_")
        raise UsageError(f"--{flag}: {problem['msg']}") from None


class TeacherRows:
    """Makes a prompt's rows from the teacher's latents, with no trip through pixels."""

    def __init__(self, run: Run, options: TeacherOptions, per_prompt: int, seed: int) -> None:
        self.run, self.options, self.per_prompt, self.seed = run, options, per_prompt, seed
        self.solver = teacher_sampler(run, options)
        self.codec, self.shape = family_of(run).codec, video_shape(run)

    def record(self) -> dict[str, Any]:
        """Return all that decides the videos, so that a job resumes with nothing else."""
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

    def rows(self, item: Item, number: int, omissions: Omissions) -> Iterator[Row]:
        text, (frames, height, width) = self.codec.encode_text([item.caption]), self.shape
        omissions.note_long_caption(self.codec, item)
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
            addresses = [(f"dataset.{self.seed}.{number}", index) for index in batch.tolist()]
            request = Request(self.run, text.expand(len(batch), -1, -1), addresses)
            latents = request.latents(self.solver, self.solver.default_schedule)
            raw = cast(InvertibleCodec, self.codec).denormalise(latents)
            for index, video in zip(batch.tolist(), raw, strict=True):
                subject = f"the prompt '{item.caption:.60}'"
                packed = pack_finite("vae_latent", video, "the teacher", subject)
                yield {"id": f"{number}_{index}"} | shared | packed
