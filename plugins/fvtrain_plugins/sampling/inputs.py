"""Checks the prompts, images and lengths that a Python program gives to a model."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import Sampler, family_of, require_of_codec
from fvtrain_plugins.data.control_prompts import Source, control_named
from fvtrain_plugins.data.control_tables import as_table
from fvtrain_plugins.data.image_prompts import (
    Image,
    Picture,
    PromptWithImages,
    Scene,
    pair_with_images,
)
from fvtrain_plugins.data.pictures import as_shown
from fvtrain_plugins.protocols.family import MAX_CLIP_FRAMES, MAX_LATENT_CELLS, pixel_frames
from fvtrain_plugins.sampling.long_video import can_stream
from fvtrain_plugins.sampling.options import check_prompt

Prompts = str | Sequence[str]
AnyImage = str | os.PathLike[str] | Scene | PIL.Image.Image | np.ndarray | Tensor
Images = AnyImage | list[AnyImage] | None  # one for all prompts, or one for each
Controls = Mapping[str, Any] | None  # by name: likewise


def prompts_with_images(prompt: Prompts, first: Images, last: Images) -> list[PromptWithImages]:
    texts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not texts:
        raise UsageError("the list of prompts is empty")
    firsts, lasts = _images(first), _images(last)
    if lasts and not firsts:
        raise UsageError("last_image goes with image")
    return pair_with_images(list(map(check_prompt, texts)), firsts, lasts)


def control_sources(run: Run, given: Controls) -> dict[str, list[Source]]:
    if not isinstance(given, Mapping | None):
        raise UsageError(f"controls must map each name to its values, not be {_described(given)}")
    sources = {}
    for name, value in (given or {}).items():
        is_several = isinstance(value, list) and not any(isinstance(x, list | Real) for x in value)
        sources[name] = [_source(run, name, each) for each in (value if is_several else [value])]
    return sources


def _source(run: Run, name: str, value: Any) -> Source:
    control, subject = control_named(run, name), f"the given {name}"
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser().absolute()
    if control.columns is not None:
        return as_table(control, value, subject)
    if len(videos := as_pixels(value, subject)) > 1:
        raise UsageError(f"{subject} is a batch; give a list with a video for each prompt")
    return videos[0].float().cpu()


def _images(given: Images) -> list[Image]:
    if given is None:
        return []
    return list(map(_image, given if isinstance(given, list) else [given]))


def _image(image: AnyImage) -> Image:
    if isinstance(image, Scene):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().absolute()
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        image = PIL.Image.fromarray(image)
    if isinstance(image, PIL.Image.Image):
        return Picture(as_shown(image))
    if isinstance(image, Tensor) and image.ndim == 3:
        return Picture((as_pixels(image[None], "an image")[0, 0].float().cpu() + 1) * 127.5)
    raise UsageError(
        "an image is a path, a PIL image, an array [height, width, 3] of uint8, or a tensor "
        f"[3, height, width] in [-1, 1], not {_described(image)}"
    )


def as_batch(tensor: Tensor, channels: int, name: str) -> Tensor:
    """Return [videos, frames, channels, H, W], with the first dimension added if it is missing."""
    is_video = isinstance(tensor, Tensor) and tensor.ndim in (4, 5) and tensor.numel()
    if not (is_video and tensor.shape[-3] == channels and tensor.is_floating_point()):
        raise UsageError(
            f"{name} must be floats with {channels} channels before the height and the width, "
            f"not {_described(tensor)}"
        )
    return (tensor if tensor.ndim == 5 else tensor[None]).detach()


def as_pixels(tensor: Tensor, name: str) -> Tensor:
    batch = as_batch(tensor, 3, name)
    # A decoder may overshoot a little, but levels up to 255 would all be clipped to white.
    if not batch.abs().mean() <= 2:
        raise UsageError(f"{name} must be in [-1, 1], but reaches {batch.abs().max():g}")
    return batch


def latent_frames(run: Run, sampler: Sampler, frames: int) -> int:
    """Return how many latent frames hold that many frames, in a video that is made whole."""
    require_of_codec(run, "another length", "stride")
    family = family_of(run)
    stride, size = family.codec.stride[0], sampler.causal.chunk_frames if sampler.causal else 1
    below = ((frames - 1) // stride + 1) // size * size
    length = below if pixel_frames(family.codec, below) == frames else below + size
    _, _, rows, columns = family.latent_shape
    most = pixel_frames(family.codec, MAX_LATENT_CELLS // (rows * columns))
    most = most if can_stream(run, sampler) else min(most, MAX_CLIP_FRAMES)
    if frames > most:
        raise UsageError(
            f"a whole video of this size may have at most {most:,} frames, not {frames:,}; only a "
            "causal model's stream has no limit"
        )
    if length != below and not can_stream(run, sampler):
        nearest = [str(pixel_frames(family.codec, count)) for count in (below, length) if count]
        raise UsageError(f"this model cannot make {frames} frames; {' or '.join(nearest)} would do")
    return length


def _described(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{list(value.shape)} of {value.dtype}"
    return f"a {type(value).__name__}"
