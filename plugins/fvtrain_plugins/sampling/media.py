"""Writes videos [3, F, H, W] in [-1, 1] as mp4 files and contact sheets."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fvtrain import write_file, writing
from fvtrain_plugins.sampling.finite import finite_pixels

BT_709 = 1  # FFmpeg's number for its matrix, its primaries and its curve alike
SMALLEST_VIDEO = 128  # pixels; players blur smaller ones, and chroma subsampling smears them
CELL, SHEET_FRAMES, LABEL_WIDTH, TITLE_HEIGHT, GAP = 48, 6, 104, 22, 10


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


def write_sheet(path: Path, rows: Mapping[str, Tensor], prompts: Sequence[str]) -> None:
    """Draw a panel for each prompt, two abreast, with a strip of frames for each row."""
    _, _, length, height, width = next(iter(rows.values())).shape
    shown = torch.linspace(0, length - 1, min(length, SHEET_FRAMES)).round().long()
    tall = min(max(CELL, height), 3 * CELL)
    wide = round(tall * width / height)
    panel = (len(shown) * (wide + 1) + GAP, TITLE_HEIGHT + len(rows) * (tall + 1) + GAP)
    font = ImageFont.load_default(14)
    lines = [line for label in rows for line in label.split("\n")]
    margin = max(LABEL_WIDTH, round(max(map(font.getlength, lines))) + 14)
    size = (margin + min(2, len(prompts)) * panel[0], (len(prompts) + 1) // 2 * panel[1])
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, prompt in enumerate(prompts):
        left, top = margin + number % 2 * panel[0], number // 2 * panel[1] + TITLE_HEIGHT
        pen.text((left, top - 5), " ".join(prompt.split())[: panel[0] // 8], "black", font, "ls")
        for row, (label, videos) in enumerate(rows.items()):
            y = top + row * (tall + 1)
            pen.text((6, y + tall // 2), label, "black", font, "lm")
            for column, frame in enumerate(to_bytes(videos[number])[shown].numpy()):
                cell = Image.fromarray(frame).resize((wide, tall), Image.Resampling.BOX)
                sheet.paste(cell, (left + column * (wide + 1), y))
    with writing(path) as draft:
        sheet.save(draft, "PNG")
