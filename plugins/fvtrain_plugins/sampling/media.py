"""Writes videos [3, F, H, W] in [-1, 1] as mp4 files."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

from fvtrain import write_file
from fvtrain_plugins.sampling.finite import finite_pixels

BT_709 = 1  # FFmpeg's number for its matrix, its primaries and its curve alike
SMALLEST_VIDEO = 128  # pixels; players blur smaller ones, and chroma subsampling smears them


def to_bytes(video: Tensor) -> Tensor:
    """Return the frames as [F, H, W, 3] in uint8."""
    levels = (finite_pixels(video).float().clamp(-1, 1) + 1) * 127.5
    return levels.round().byte().permute(1, 2, 3, 0).cpu()


def write_video(path: Path, video: Tensor, fps: float, caption: str = "") -> None:
    write_file(path, as_mp4(video, fps, caption))


def as_mp4(video: Tensor, fps: float, caption: str) -> bytes:
    encoded = io.BytesIO()
    with encoding(encoded, fps, caption) as append:
        append(video)
    return encoded.getvalue()


@contextmanager
def encoding(
    file: Any, fps: float, caption: str, options: dict[str, str] | None = None
) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that appends frames to the mp4 in `file`. `options` go to the muxer."""
    with av.open(file, "w", format="mp4", container_options=options) as container:
        container.metadata["title"] = caption.encode(errors="replace").decode()
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options={"crf": "16"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        # Untagged, a player would guess the colours by the size.
        codec.colorspace = codec.color_primaries = codec.color_trc = BT_709
        codec.color_range = ColorRange.MPEG
        reformatter = VideoReformatter()  # PyAV's shared one keeps threads, and hangs after a fork

        def append(video: Tensor) -> None:
            frames = _for_h264(video)
            if not codec.is_open:
                codec.height, codec.width = frames.shape[1:3]
            for pixels in frames.numpy():
                frame = reformatter.reformat(
                    av.VideoFrame.from_ndarray(pixels, format="rgb24"),
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                )
                container.mux(stream.encode(frame))

        try:
            yield append
        finally:
            if codec.is_open:
                container.mux(stream.encode())


def _for_h264(video: Tensor) -> Tensor:
    """Enlarge small frames, and pad them to the even sizes that H.264 needs."""
    frames = to_bytes(video)
    zoom = max(1, SMALLEST_VIDEO // min(frames.shape[1:3]))
    frames = frames.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    padding = (0, 0, 0, frames.shape[2] % 2, 0, frames.shape[1] % 2)
    return torch.nn.functional.pad(frames, padding).contiguous()


def beside(images: Tensor, video: Tensor) -> Tensor:
    """Put the first of `images` [3, count, H, W] left of `video`, and any last one right."""
    first, *last = (image.expand_as(video) for image in images.to(video).split(1, dim=1))
    return torch.cat([first, video, *last], dim=3)
