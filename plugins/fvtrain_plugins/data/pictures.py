"""Pictures as a viewer shows them."""

import io
from typing import Any, BinaryIO

import av
import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener
from torch import Tensor

from fvtrain_plugins.data.sizes import Size
from fvtrain_plugins.data.video_filters import graded, needs_grading

BLACK, WHITE = 0, 255

register_heif_opener()


def open_container(file: BinaryIO) -> av.container.InputContainer:
    """Open it even if its tags are no UTF-8, as from old cameras. PyAV 19 does so itself."""
    is_strict = int(av.__version__.partition(".")[0]) < 19
    options: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
    container: av.container.InputContainer = av.open(file, "r", **options)
    return container


def upright_size(image: Image.Image, exif: Image.Exif) -> Size:
    is_sideways = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    if is_sideways and image.format != "TIFF":  # Pillow has turned a TIFF already
        return Size(image.width, image.height)
    return Size(image.height, image.width)


def colour_tags(image: Image.Image, file: BinaryIO) -> tuple[int, int] | None:
    """Return the primaries and transfer function of a HEIC or an AVIF, tagged as video is."""
    if tags := image.info.get("nclx_profile"):
        return tags["color_primaries"], tags["transfer_characteristics"]
    if image.format != "AVIF":
        return None
    file.seek(0)
    with open_container(file) as container:  # Pillow does not tell them
        codec = container.streams.video[0].codec_context
        return codec.color_primaries, codec.color_trc


def as_shown(
    image: Image.Image, tags: tuple[int, int] | None = None, background: int = WHITE
) -> Tensor:
    """Return [3, H, W] in uint8: upright, in sRGB, and with that grey behind transparency."""
    try:
        return _as_shown(image, tags, background)
    except (ValueError, EOFError, RuntimeError) as error:  # from the decoders of HEIC and AVIF
        raise OSError(str(error).strip()) from None


def _as_shown(image: Image.Image, tags: tuple[int, int] | None, background: int) -> Tensor:
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        levels = np.asarray(image)
        opaque = levels != image.info.get("transparency")
        levels = np.where(opaque, levels / 257, background)
        image = Image.fromarray(levels.round().astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    shown = Image.new("RGB", image.size, (background,) * 3)
    colours = _in_srgb(image, profile)
    if tags and not profile and needs_grading(*tags):
        frame = av.VideoFrame.from_ndarray(np.asarray(colours), format="rgb24")
        colours = Image.fromarray(graded(frame, *tags).to_ndarray())
    shown.paste(colours, mask=opacity)
    return torch.from_numpy(np.array(shown)).permute(2, 0, 1)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    colours = image if image.mode == "CMYK" else image.convert("RGBA").convert("RGB")
    if not profile:
        return colours.convert("RGB")
    embedded, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
    if embedded.profile.xcolor_space.strip() == "GRAY":
        colours = colours.convert("L")
    converted = ImageCms.profileToProfile(colours, embedded, srgb, outputMode="RGB")
    assert converted is not None
    return converted
