"""The two ways in which a Wan takes an image (arXiv 2503.20314), and which one a pipeline uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import Condition, load_pretrained
from fvtrain_plugins.protocols.family import FAMILY, Codec, Shape, pixel_frames
from fvtrain_plugins.protocols.images import FIRST_FRAME, ImageInput
from fvtrain_plugins.wan.sources import ModelFolder
from fvtrain_plugins.wan.vae import VAE_BYTES

Images = Literal["first", "first_and_last", False]
COUNTS = {"first": 1, "first_and_last": 2}
CLIP_FEATURE = "clip_feature"  # FastVideo's name
LAST_FRAME = "has_last_frame"  # a flag: only its presence matters
CLIP_PARTS = {
    "image_encoder": ["transformers", "CLIPVisionModel"],
    "image_processor": ["transformers", "CLIPImageProcessor"],
}
CLIP_BYTES = 4 * 632e6  # the published ViT-H/14, in fp32


class Clip:
    """The pipeline's image encoder, loaded when first used."""

    def __init__(self, folder: ModelFolder, device: torch.device) -> None:
        self.folder, self.device = folder, device
        config = folder.read_json("image_encoder/config.json")
        if config is None:
            raise UsageError(
                f"{folder.location} has no image_encoder/, and its transformer takes CLIP features"
            )
        self.tokens: int = (config["image_size"] // config["patch_size"]) ** 2 + 1
        self.width: int = config["hidden_size"]

    @cached_property
    def _models(self) -> tuple[Any, Any]:
        from transformers import CLIPImageProcessorPil, CLIPVisionModel

        encoder = load_pretrained(
            CLIPVisionModel, self.folder.part("image_encoder"), dtype=torch.float32
        )
        processor = CLIPImageProcessorPil.from_pretrained(self.folder.part("image_processor"))
        return processor, encoder.to(self.device, non_blocking=True)

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """Encode [3, count, H, W] to the states [count × tokens, width] before the last block."""
        processor, encoder = self._models
        pictures = ((images.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 3, 0).cpu()
        inputs = processor(
            images=list(pictures.numpy()), input_data_format="channels_last", return_tensors="pt"
        )
        pixels = inputs.pixel_values.to(self.device, non_blocking=True)
        states = encoder(pixel_values=pixels, output_hidden_states=True).hidden_states
        features: Tensor = states[-2].flatten(0, 1)
        return features

    def release(self) -> None:
        self.__dict__.pop("_models", None)


@dataclass
class Concatenation:
    """Wan2.1 I2V and FLF2V, and Wan2.2 I2V-A14B.

    Beside the noisy latents lie a mask, and the latents of a video that is grey wherever no image
    is given. Every frame is noised and predicted, the first too.
    """

    codec: Codec
    clip: Clip | None
    counts: tuple[int, ...]
    count: int
    replaces = False

    @property
    def encoder_size(self) -> float:
        vae = VAE_BYTES.get(self.codec.channels, 0)
        return vae + (CLIP_BYTES if self.clip else 0)

    def shapes(self, shape: Shape, count: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        if self.clip:
            shapes[CLIP_FEATURE] = (count * self.clip.tokens, self.clip.width)
        shapes[FIRST_FRAME] = shape
        if count == 2:
            shapes[LAST_FRAME] = (1,)
        return shapes

    def encode(self, images: Tensor, frames: int) -> dict[str, Tensor]:
        fields = {CLIP_FEATURE: self.clip.features(images)} if self.clip else {}
        _, count, height, width = images.shape
        if count == 2 and frames == 1:
            raise UsageError("a video of one frame cannot end in a second image")
        video = images.new_zeros(3, pixel_frames(self.codec, frames), height, width)
        video[:, 0] = images[:, 0]
        if count == 2:
            video[:, -1] = images[:, 1]
        fields[FIRST_FRAME] = self.codec.normalise(self.codec.encode(video[None]))[0]
        if count == 2:
            fields[LAST_FRAME] = torch.ones(1)
        return fields

    def release(self) -> None:
        if self.clip:
            self.clip.release()

    def added_to(self, condition: Condition, data: Mapping[str, Any]) -> Condition:
        if FIRST_FRAME not in data:
            raise UsageError("this model starts every video from an image, and here it has none")
        latents = data[FIRST_FRAME]
        # A channel for each pixel frame of a latent frame. The first frame has all four to itself.
        mask = latents.new_zeros(len(latents), self.codec.stride[0], *latents.shape[2:])
        mask[:, :, 0] = 1
        if LAST_FRAME in data:
            mask[:, -1, -1] = 1
        extras = {"known_frames": torch.cat([mask, latents], dim=1)}
        if self.clip:
            extras["image_features"] = data[CLIP_FEATURE]
        return Condition(condition.text, condition.extras | extras, condition.given)


@dataclass
class Replacement:
    """Wan2.2 TI2V-5B, and nano. The image's own latent frame takes the place of the first."""

    codec: Codec
    count: int
    counts = (0, 1)
    replaces = True

    @property
    def encoder_size(self) -> float:
        return VAE_BYTES.get(self.codec.channels, 0)

    def shapes(self, shape: Shape, count: int) -> dict[str, tuple[int, ...]]:
        channels, _, height, width = shape
        return {FIRST_FRAME: (channels, 1, height, width)}

    def encode(self, images: Tensor, frames: int) -> dict[str, Tensor]:
        return {FIRST_FRAME: self.codec.normalise(self.codec.encode(images[None]))[0]}

    def release(self) -> None:
        """The VAE also decodes, so it stays."""

    def added_to(self, condition: Condition, data: Mapping[str, Any]) -> Condition:
        if FIRST_FRAME not in data:
            return condition
        return Condition(condition.text, condition.extras, data[FIRST_FRAME])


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
