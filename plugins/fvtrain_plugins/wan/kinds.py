"""Tells from a pipeline's folder how its Wan takes an image, if it takes one."""

from collections.abc import Mapping
from typing import Any, Literal

from fvtrain import Run
from fvtrain_plugins.protocols.family import FAMILY, Codec
from fvtrain_plugins.protocols.images import ImageInput
from fvtrain_plugins.wan.images import Clip, Concatenation, Replacement
from fvtrain_plugins.wan.sources import ModelFolder

Images = Literal["first", "first_and_last", False]
COUNTS = {"first": 1, "first_and_last": 2}


def concatenates(config: Mapping[str, Any], codec: Codec) -> bool:
    """Whether the transformer's input has room for a mask and a second set of latents."""
    return bool(config["in_channels"] == 2 * codec.channels + codec.stride[0])


def kind_of(config: Mapping[str, Any], codec: Codec) -> str:
    """Describe the model's kind, for messages. Models of one kind take the same condition."""
    if not concatenates(config, codec):
        return "a model with no input channels for an image"
    if not config.get("image_dim"):
        return "an image-to-video model without CLIP features"
    if config.get("pos_embed_seq_len"):
        return "a first-and-last-frame model"
    return "an image-to-video model with CLIP features"


def image_input(
    run: Run, folder: ModelFolder, codec: Codec, requested: Images | None
) -> ImageInput | None:
    if requested is False:
        return None
    config = folder.transformer_config()
    if config and concatenates(config, codec):
        return _concatenation(run, folder, codec, config, requested)
    if requested == "first_and_last":
        problem = f"{folder.location} cannot end a video in an image"
        raise run.recipe.error(run.key_of(FAMILY, "images"), problem)
    if requested is None and not folder.replaces_first_frame():
        return None
    return Replacement(codec, count=COUNTS[requested] if requested else 0)


def _concatenation(
    run: Run, folder: ModelFolder, codec: Codec, config: Mapping[str, Any], requested: str | None
) -> Concatenation:
    clip: Clip | None = None
    counts: tuple[int, ...] = (1, 2)
    if config.get("image_dim"):
        clip = Clip(folder, run.device)
        counts = (2,) if config.get("pos_embed_seq_len") else (1,)
    count = COUNTS[requested] if requested else counts[0]
    if count not in counts:
        problem = f"cannot be '{requested}', as {folder.location} is {kind_of(config, codec)}"
        raise run.recipe.error(run.key_of(FAMILY, "images"), problem)
    if requested and run.training:
        counts = (count,)
    return Concatenation(codec, clip, counts, count)
