"""The stages of `doctor RECIPE` besides training. Each raises an error if it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from fvtrain import Random, Run, RunError, UsageError
from fvtrain_plugins.api import Denoiser, Exports, family_of, images_of, sampler_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.exporting.pipeline import export as write_export
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.data import require_text_and_images_alone
from fvtrain_plugins.protocols.family import family_with, require_of_codec
from fvtrain_plugins.sampling.media import write_video
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source
from fvtrain_plugins.weights.loading import check_weights
from fvtrain_plugins.weights.mapping import one_tensor_at_a_time

PROMPTS = ("a red disc moving left", "a blue ring moving up")
MOST_STEPS = 8  # of a longer schedule, only the first and the last are taken


class NotApplicable(Exception):
    """The recipe's model family does not have this stage."""


@contextmanager
def _skipped_if_unsupported() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise NotApplicable(error) from None


def _check_finite(values: Tensor, subject: str) -> None:
    if not values.isfinite().all():
        raise RunError(f"{subject} holds NaN or infinity")


@torch.no_grad()
def text_encoder(run: Run) -> None:
    with _skipped_if_unsupported():
        require_of_codec(run, "this", "encode_text")
    text = family_of(run).codec.encode_text(PROMPTS)
    _check_finite(text, "the encoded text")
    if text[0].numel() > 1 and torch.equal(*text):
        raise RunError("two different prompts are encoded alike")


@torch.no_grad()
def vae(run: Run) -> None:
    """Decode at the recipe's size, as validation and sampling do."""
    with _skipped_if_unsupported():
        require_of_codec(run, "this", "decode")
    family = family_of(run)
    latents = Random("doctor").normal((1, *family.latent_shape), run.device)
    video = family.codec.decode(latents)
    _check_finite(video, "the decoded video")
    if hasattr(family.codec, "encode"):
        _check_finite(family.codec.encode(video[:, :, :1]), "the encoded frame")


def sample(run_folder: Path, overrides: list[str]) -> None:
    run = open_source(str(run_folder), overrides=overrides)
    with _skipped_if_unsupported():
        require_of_codec(run, "this", "encode_text", "decode", "fps")
        require_text_and_images_alone(run, "sample")
    run.call("setup")
    images, sampler = images_of(run), sampler_of(run).sampler
    grey = [torch.zeros(3, images.count, *video_shape(run)[1:])] if images and images.count else []
    schedule, steps = sampler.default_schedule, len(sampler.timesteps)
    if steps > MOST_STEPS:
        schedule = "F" + "-" * (steps - 2) + "F"
    request, family = Request.of(run, PROMPTS[:1], seed=0, images=grey), family_of(run)
    for control in Control.all_of(run):
        if control.rest is None:
            shape = control.shape(family.latent_shape, family.codec.stride[0])
            request.fields[control.name] = torch.zeros(1, *shape, device=run.device)
    (video,) = request.videos(sampler, schedule)
    _check_finite(video, "the video")
    write_video(run_folder / "sample.mp4", video, family_of(run).codec.fps, PROMPTS[0])


def export(run_folder: Path, overrides: list[str], output: Path) -> None:
    run = open_source(str(run_folder), overrides=overrides)
    with _skipped_if_unsupported():
        family_with(run, Exports, "export")
    output.mkdir()
    with one_tensor_at_a_time():
        write_export(run, output, as_adapter=False, model_pt=None, dtype=torch.bfloat16)
    exported = open_source(str(output), overrides=overrides)
    check_weights(exported, Denoiser.roles_of(exported))
