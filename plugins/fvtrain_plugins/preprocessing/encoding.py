"""Turns one clip, still or prompt into the rows of a dataset."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from fvtrain import RunError, UsageError
from fvtrain_plugins.api import Control, DataField
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.buckets import Sides, nearest
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.dataset_folder import BREAKS_OFF
from fvtrain_plugins.data.footage import Footage, open_footage, samples_of
from fvtrain_plugins.data.media_files import UnusableClip
from fvtrain_plugins.data.prompts import without_padding
from fvtrain_plugins.data.sizes import HEAVY_CROP, NOTABLE_CROP, Size
from fvtrain_plugins.preprocessing.controls import reading_control
from fvtrain_plugins.preprocessing.masks import latent_weights, reading_mask
from fvtrain_plugins.protocols.data import LOSS_MASK
from fvtrain_plugins.protocols.family import Codec, latent_shape
from fvtrain_plugins.protocols.images import FIRST_FRAME, ImageInput

MAX_CROP = 0.5  # of a clip whose shape the model takes at no size

Row = dict[str, Any]


@dataclass(frozen=True)
class Cutting:
    """How samples are cut from a clip. By default it gives one, of the recipe's shape."""

    buckets: Sequence[Sides] = ()
    lengths: Sequence[int] = ()  # in frames
    samples_per_clip: int = 1
    first_frames: bool = False  # nothing but the image that a video starts from
    # Sizes for a clip that the recipe's size would crop heavily. Without any, it is cropped.
    spare_sizes: Sequence[Sides] = ()

    def record(self) -> dict[str, Any]:
        """Return the settings that differ from one cropped sample of each clip."""
        settings = {
            "buckets": bool(self.buckets),
            "lengths": list(self.lengths),
            "samples_per_clip": self.samples_per_clip > 1 and self.samples_per_clip,
            "first_frames": self.first_frames,
            "keeps_picture": bool(self.spare_sizes),
        }
        return {name: value for name, value in settings.items() if value}


@dataclass
class Omissions:
    """The input that was skipped or cut, by file."""

    skipped: list[dict[str, str]]
    cropped: list[dict[str, Any]]

    def note_long_caption(self, codec: Codec, item: Item) -> None:
        if hasattr(codec, "tokens_cut") and (tokens := codec.tokens_cut(item.caption)):
            file = _place_of(item) if item.video else {}
            self.cropped.append(file | {"caption": item.caption, "tokens_cut": tokens})


def skip_of(item: Item, reason: str) -> dict[str, Any]:
    """Return an entry of `skipped.jsonl`."""
    return _place_of(item) | {"reason": reason}


def _place_of(item: Item) -> dict[str, Any]:
    span = {"start": item.part.start, "end": item.part.end} if item.part.is_cut else {}
    return {"file": str(item.video or item.name)} | span


def pack_finite(name: str, tensor: Tensor, network: str, subject: str) -> Row:
    """Return the columns of `tensor`, which `network` has made of `subject`."""
    if not tensor.isfinite().all():
        raise RunError(
            f"{network} gives values that are not finite for {subject}, so they are not written. "
            "Check its weights and the device, then repeat the command"
        )
    return columns.pack(name, tensor)


def text_columns(caption: str, text: Tensor) -> Row:
    """Return the columns of a caption and its embedding `text`, without the padding."""
    subject = f"the caption '{caption:.60}'"
    packed = pack_finite("text_embedding", without_padding(text), "the text encoder", subject)
    return {"caption": caption} | packed


@dataclass
class Encoder:
    codec: Codec
    shape: tuple[int, int, int]  # frames, height and width in pixels
    fps: float
    data_fields: Sequence[DataField]
    images: ImageInput | None
    cutting: Cutting
    has_masks: bool = False
    controls: Sequence[Control] = ()

    def __post_init__(self) -> None:
        images = self.images
        # A frame that replaces the first is already there, in the video's own latents.
        is_stored = images and (self.cutting.first_frames or not images.replaces)
        self.image_count = max(images.count, 1) if images and is_stored else 0

    def schema(self) -> Any:
        names = [field.name for field in self.data_fields]
        names += [control.name for control in self.controls]
        if self.has_masks:
            names.append(LOSS_MASK)
        if self.images and self.image_count:
            names += self.images.shapes(latent_shape(self.codec, *self.shape), self.image_count)
            names.append(columns.PIL_IMAGE)
        absent = columns.tensor_columns("vae_latent") if self.cutting.first_frames else []
        fields = [field for field in columns.VIDEO_SCHEMA if field.name not in absent]
        for name in names:
            fields += columns.tensor_fields(name)
        return pa.schema(fields)

    def rows(self, item: Item, number: int, omissions: Omissions) -> Iterator[Row]:
        """Yield the item's rows. A clip that breaks off keeps the samples that came before."""
        count = 0
        try:
            if not item.caption:
                raise UnusableClip(item.problem or "it has no caption")
            text: Row = {}
            for sample in self._samples(item, omissions) if item.video else [{}]:
                if not text:
                    text = self.text(item.caption)
                    omissions.note_long_caption(self.codec, item)
                yield {"id": f"{number}_{count}" if count else str(number)} | sample | text
                count += 1
        except UnusableClip as reason:
            message = f"{BREAKS_OFF}: after {count} samples, {reason}" if count else str(reason)
            omissions.skipped.append(skip_of(item, message))

    def text(self, caption: str) -> Row:
        return text_columns(caption, self.codec.encode_text([caption])[0])

    def _samples(self, item: Item, omissions: Omissions) -> Iterator[Row]:
        assert item.video is not None
        with open_footage(item.video, item.part) as footage, ExitStack() as stack:
            sides = self._sides(footage.size)
            next_mask = stack.enter_context(reading_mask(item, sides, self.fps))
            next_values = {
                control.name: stack.enter_context(
                    reading_control(control, path, item, self.codec, sides, self.fps)
                )
                for control, path in zip(self.controls, item.controls, strict=True)
            }
            samples = samples_of(footage, self._lengths(footage), *sides, self.fps)
            kind = "image" if footage.is_still or self.cutting.first_frames else "video"
            frames = 0
            for pixels in islice(samples, self.cutting.samples_per_clip):
                frames += pixels.shape[1]
                row = self._mask_columns(next_mask(pixels)) if self.has_masks else {}
                for name, values in next_values.items():
                    row |= pack_finite(name, values(pixels.shape[1]), "the VAE", str(item.video))
                row |= self._tensors(pixels, str(item.video))
                yield row | {"file_name": item.name, "media_type": kind}
                del pixels, row  # before the next are decoded
        entry: dict[str, Any] = {}
        if (lost := footage.size.lost_to(Size(*sides))) > NOTABLE_CROP:
            entry["picture_lost"] = round(lost, 3)
        unused = (footage.seconds or 0) - frames / self.fps
        if kind == "video" and unused >= self.shape[0] / self.fps:
            entry["seconds_unused"] = round(unused, 1)
        if entry:
            omissions.cropped.append(_place_of(item) | entry)

    def _sides(self, shown: Size) -> Sides:
        sides = nearest(list(self.cutting.buckets or [self.shape[1:]]), shown)
        if not self.cutting.spare_sizes or shown.lost_to(Size(*sides)) <= HEAVY_CROP:
            return sides
        sides = nearest(list(self.cutting.spare_sizes), shown)
        if (lost := shown.lost_to(Size(*sides))) > MAX_CROP:
            raise UnusableClip(
                f"its shape fits none of the model's sizes: it would lose {lost:.0%} of its "
                "picture, which needs --crop"
            )
        return sides

    def _lengths(self, footage: Footage) -> Sequence[int]:
        if self.cutting.first_frames:
            return [1]
        if not footage.is_still:
            return self.cutting.lengths or [self.shape[0]]
        if self.image_count == 2:
            raise UnusableClip("it is a still, and this model needs a first and a last frame")
        if not self.cutting.buckets and self.shape[0] > 1:
            flags = "--buckets, --frames 1 or --first-frames"
            flags = flags if self.images else "--buckets or --frames 1"
            raise UnusableClip(f"it is a still, which needs {flags}")
        return [1]

    def _mask_columns(self, mask: Tensor) -> Row:
        weights = latent_weights(mask, self.codec.stride)
        if not weights.any():
            raise UnusableClip("its mask hides all of it: the loss counts where a mask is white")
        return columns.pack(LOSS_MASK, weights)

    def _tensors(self, pixels: Tensor, file: str) -> Row:
        _, frames, height, width = pixels.shape
        row = {"width": width, "height": height, "duration_sec": frames / self.fps, "fps": self.fps}
        tensors = {}
        if self.cutting.first_frames:
            latent_frames = latent_shape(self.codec, *self.shape)[1]
        else:
            tensors["vae_latent"] = self.codec.encode(pixels[None])[0]
            latent_frames = tensors["vae_latent"].shape[1]
        for field in self.data_fields:
            tensors[field.name] = value = field.encode(pixels)
            if value.shape != tuple(field.shape):
                shapes = f"{list(value.shape)}, but declares {list(field.shape)}"
                raise UsageError(f"the family makes '{field.name}' in the shape {shapes}")
        if self.images and self.image_count:
            tensors |= self.images.encode(pixels[:, [0, -1][: self.image_count]], latent_frames)
            tensors[columns.PIL_IMAGE] = torch.empty(0)
        for name, tensor in tensors.items():
            is_latent = name in ("vae_latent", FIRST_FRAME)
            network = "the VAE" if is_latent else f"the encoder of '{name}'"
            row |= pack_finite(name, tensor, network, file)
        return row | {"num_frames": latent_frames}
