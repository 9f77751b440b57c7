"""Decodes a video, an animation or a still as a player shows it, one frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import Colorspace
from PIL import ExifTags, Image, ImageCms, ImageSequence, UnidentifiedImageError
from torch import Tensor

from fvtrain_plugins.data.media_files import PICTURE_SUFFIXES
from fvtrain_plugins.data.pictures import Size, as_shown, fitted

TOLERANCE = 1e-3  # seconds. Matroska rounds timestamps to that
UNTAGGED = 2  # FFmpeg's number for a colour space that the file does not state
HIGH_DEFINITION = Size(720, 1280)
# Browsers show a frame of an animation that asks for 10 ms or less for 100 ms.
SHORTEST_DELAY, DEFAULT_DELAY = 10, 100
FAULTS = (av.FFmpegError, OSError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError)


class UnusableClip(Exception):
    """A reason to skip one clip and go on."""


class _Frame(NamedTuple):
    until: float  # seconds from the first frame to the next after this one
    pixels: Callable[[], Tensor]  # [3, H, W] in uint8. A frame that is passed over costs less


@dataclass
class Footage:
    size: Size  # as shown
    seconds: float | None  # if the file states them
    is_still: bool
    _frames: Iterator[_Frame]

    def frames(self, fps: float, height: int, width: int) -> Iterator[Tensor]:
        """[3, H, W] in [-1, 1]: what is on show at each tick of `fps`, cropped to its centre."""
        tick = 0
        for frame in self._frames:
            pixels = None
            while tick == 0 or tick / fps + TOLERANCE < frame.until:
                if pixels is None:
                    pixels = fitted(frame.pixels(), self.size, height, width)
                yield pixels
                tick += 1


@contextmanager
def open_footage(path: Path) -> Iterator[Footage]:
    """Whatever is wrong with the file, now or at a later frame, raises `UnusableClip`."""
    opener = _picture if path.suffix.lower() in PICTURE_SUFFIXES else _video
    try:
        with path.open("rb") as file, opener(file) as footage:
            yield footage
    except UnidentifiedImageError:
        raise UnusableClip("it cannot be read: it is no image of a known format") from None
    except FAULTS as error:
        raise UnusableClip(
            f"it cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from None


@contextmanager
def _picture(file: BinaryIO) -> Iterator[Footage]:
    with Image.open(file) as image:
        # The further pictures of a camera's JPEG or of a TIFF are previews or pages.
        moves = getattr(image, "is_animated", False) and image.format not in ("MPO", "TIFF")
        size = Size(image.height, image.width)
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if is_sideways and image.format != "TIFF":  # Pillow has turned a TIFF already
            size = Size(image.width, image.height)
        frames = _animation(image) if moves else iter([_Frame(0, partial(as_shown, image))])
        yield Footage(size, None, not moves, frames)


def _animation(image: Image.Image) -> Iterator[_Frame]:
    milliseconds = 0
    for picture in ImageSequence.Iterator(image):
        picture.load()  # WebP tells a frame's duration only then
        delay = picture.info.get("duration") or 0
        milliseconds += delay if delay > SHORTEST_DELAY else DEFAULT_DELAY
        yield _Frame(milliseconds / 1000, partial(as_shown, picture))


@contextmanager
def _video(file: BinaryIO) -> Iterator[Footage]:
    with av.open(file, "r", metadata_errors="replace") as container:
        if not container.streams.video:
            raise UnusableClip("it has no video stream")
        stream = container.streams.video[0]
        decoded = container.decode(stream)
        first = next(decoded, None)
        if first is None:
            raise UnusableClip("it has no frames")
        turn = _Turn.of(first)
        size = Size(first.height, first.width * float(stream.sample_aspect_ratio or 1))
        gap = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        # AVI stores no times of display, and FFmpeg's guesses at them are out of order.
        clock = "dts" if container.format.name == "avi" else "pts"
        frames = (
            _Frame(until, partial(_pixels, frame, turn))
            for frame, until in _timed(first, decoded, clock, gap)
        )
        seconds = container.duration / av.time_base if container.duration else None
        yield Footage(Size(*size[::-1]) if turn.transposes else size, seconds, False, frames)


def _timed(first: Any, later: Iterator[Any], clock: str, gap: float) -> Iterator[tuple[Any, float]]:
    """Each frame, and when it leaves the screen. Without two rising stamps it lasts for `gap`."""
    until, shown, unit = 0.0, first, float(first.time_base or 0)
    for coming in chain(later, [None]):
        start, end = getattr(shown, clock), getattr(coming, clock, None)
        if start is not None and end is not None and end > start:
            until += (end - start) * unit
        else:
            until += (shown.duration or 0) * unit or gap
        yield shown, until
        shown = coming


class _Turn(NamedTuple):
    """One of the eight orientations. Phones store upright video sideways, and selfies mirrored."""

    transposes: bool = False
    flipped_axes: tuple[int, ...] = ()  # after that

    @classmethod
    def of(cls, frame: Any) -> "_Turn":
        tag = frame.side_data.get("DISPLAYMATRIX")
        if tag is None:
            return cls()
        # It shows the stored point (x, y) at (a·x + c·y, b·x + d·y).
        (a, b, _), (c, d, _), _ = np.frombuffer(tag, np.int32).reshape(3, 3).tolist()
        transposes = abs(b) > abs(a)
        down, right = (b, c) if transposes else (d, a)
        return cls(transposes, tuple(axis for axis, sign in ((1, down), (2, right)) if sign < 0))


def _pixels(frame: Any, turn: _Turn) -> Tensor:
    is_large = frame.height >= HIGH_DEFINITION.height or frame.width >= HIGH_DEFINITION.width
    # Players take untagged HD for BT.709, where FFmpeg would take BT.601.
    guess = Colorspace.ITU709 if is_large and frame.colorspace == UNTAGGED else None
    rgb = frame.to_ndarray(format="rgb24", src_colorspace=guess)
    pixels = torch.from_numpy(rgb).permute(2, 0, 1)
    return (pixels.mT if turn.transposes else pixels).flip(turn.flipped_axes)
