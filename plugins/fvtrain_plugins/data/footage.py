"""Reads samples from a video, an animation, a folder of frames or a still, or a part of one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

import av
import torch
from PIL import Image, ImageCms, ImageSequence, UnidentifiedImageError
from torch import Tensor

from fvtrain_plugins.data.media_files import UnusableClip, files_of, is_picture
from fvtrain_plugins.data.parts import WHOLE, Part
from fvtrain_plugins.data.pictures import (
    WHITE,
    as_shown,
    colour_tags,
    open_container,
    upright_size,
)
from fvtrain_plugins.data.sizes import Size, fitted
from fvtrain_plugins.data.video_frames import Frame, VideoStream

READER_VERSION = 3  # raise it when the same file gives other pixels
TOLERANCE = 1e-3  # seconds. Matroska rounds timestamps to that
RANGE_SLACK = 0.25  # seconds by which a cut clip's length may differ from its range
RANGE_OVERSHOOT = 1  # seconds by which a rounded range may end after its clip
# Browsers show a frame of an animation that asks for 10 ms or less for 100 ms.
SHORTEST_DELAY, DEFAULT_DELAY = 10, 100
FAULTS = (av.FFmpegError, OSError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError)
ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}

T = TypeVar("T")


@dataclass
class Footage:
    size: Size  # as shown
    seconds: float | None  # if the file states them
    is_still: bool
    _frames: Iterator[Frame]
    is_timed: bool = True  # if not, every frame is taken once, at any rate
    rate: float | None = None  # a video's frames a second

    def frames(self, fps: float, height: int, width: int) -> Iterator[Tensor]:
        """Yield the frame on show at each tick of `fps`, centre-cropped: [3, H, W] in [-1, 1]."""
        fit = partial(fitted, shown=self.size, height=height, width=width)
        return _at_ticks(self._frames, fps if self.is_timed else 1, fit)


def _at_ticks(frames: Iterator[Frame], rate: float, convert: Callable[[Tensor], T]) -> Iterator[T]:
    tick = 0
    for frame in frames:
        converted = None
        while tick == 0 or tick / rate + TOLERANCE < frame.until:
            if converted is None:
                converted = convert(frame.pixels())
            yield converted
            tick += 1
    if not tick:
        raise UnusableClip("its range goes past its end: no frame lies in it")


def frame_numbers(path: Path, part: Part, fps: float) -> tuple[list[int], int]:
    """Return which of the whole clip's frames `Footage.frames` yields, and how many it has."""
    with _errors_as_unusable():
        whole, ends = _frame_ends(path.absolute(), part.rate, path.stat().st_mtime_ns)
    seconds = ends[-1] if path.is_dir() else whole.seconds
    part = _checked_range(part, seconds, whole.rate or part.rate or 1)
    numbered = (Frame(end, partial(torch.tensor, number)) for number, end in enumerate(ends))
    frames = numbered if whole.is_still else _frames_in_range(numbered, part)
    return list(_at_ticks(frames, fps if whole.is_timed else 1, int)), len(ends)


@lru_cache(maxsize=4)  # many time ranges may share a film
def _frame_ends(path: Path, rate: float | None, stamp: int) -> tuple[Footage, list[float]]:
    with open_footage(path, Part(rate=rate)) as whole:
        return replace(whole, _frames=iter(())), [frame.until for frame in whole._frames]


@contextmanager
def open_footage(path: Path, part: Part = WHOLE, background: int = WHITE) -> Iterator[Footage]:
    """Whatever is wrong with the file, now or at a later frame, raises `UnusableClip`."""
    with _errors_as_unusable():
        if path.is_dir():
            yield _folder_of_frames(path, part, background)
        else:
            opener = _picture if is_picture(path) else _video
            with path.open("rb") as file, opener(file, part, background) as footage:
                yield footage


def stated_size(path: Path, part: Part = WHOLE) -> Size:
    """Return the size. A complete still's comes from its header, far quicker than decoding."""
    if part == WHOLE and is_picture(path):
        with _errors_as_unusable(), path.open("rb") as file, Image.open(file) as image:
            if ending := ENDINGS.get(image.format or ""):
                file.seek(-len(ending), os.SEEK_END)
                if file.read() != ending:
                    image.load()  # fails if it was cut short
            return upright_size(image, Image.Image.getexif(image))  # a PNG's own would decode it
    with open_footage(path, part) as footage:
        return footage.size


def read_clip(path: Path, shape: tuple[int, int, int], fps: float, part: Part = WHOLE) -> Tensor:
    """Return [3, F, H, W] in [-1, 1]: the first frames at `fps`, centre-cropped and resized."""
    length, height, width = shape
    with open_footage(path, part) as footage:
        return next(samples_of(footage, [length], height, width, fps))


def samples_of(
    footage: Footage, lengths: Sequence[int], height: int, width: int, fps: float
) -> Iterator[Tensor]:
    """Yield consecutive samples, each of the longest of `lengths` that the rest allows."""
    frames = footage.frames(fps, height, width)
    pending = list(islice(frames, max(lengths)))
    if len(pending) < min(lengths):
        raise UnusableClip(
            f"it is too short: {len(pending)} frames at {fps:g} fps, not {min(lengths)}"
        )
    while length := max((n for n in lengths if n <= len(pending)), default=0):
        sample, pending = torch.stack(pending[:length], dim=1), pending[length:]
        yield sample
        del sample
        pending += islice(frames, max(lengths) - len(pending))


@contextmanager
def _errors_as_unusable() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnusableClip("it cannot be read: it is no image of a known format") from None
    except FAULTS as error:
        cause = getattr(error, "strerror", None) or error
        raise UnusableClip(f"it cannot be read: {cause}") from None


@contextmanager
def _picture(file: BinaryIO, part: Part, background: int) -> Iterator[Footage]:
    with Image.open(file) as image:
        # The further pictures of a camera's JPEG or HEIC, or of a TIFF, are previews or pages.
        has_pages = image.format in ("MPO", "HEIF", "TIFF")
        animated = getattr(image, "is_animated", False) and not has_pages
        size, tags = upright_size(image, image.getexif()), colour_tags(image, file)
        if animated:
            frames = _frames_in_range(_animation(image, background), part)
        else:
            frames = iter([Frame(0, partial(as_shown, image, tags, background))])
        yield _cropped_to_box(Footage(size, None, not animated, frames), size, part)


def _animation(image: Image.Image, background: int) -> Iterator[Frame]:
    milliseconds = 0
    for picture in ImageSequence.Iterator(image):
        picture.load()  # WebP tells a frame's duration only then
        delay = picture.info.get("duration") or 0
        milliseconds += delay if delay > SHORTEST_DELAY else DEFAULT_DELAY
        yield Frame(milliseconds / 1000, partial(as_shown, picture, None, background))


def _folder_of_frames(folder: Path, part: Part, background: int) -> Footage:
    paths = files_of(folder)
    if not paths:
        raise UnusableClip("it is a folder with no pictures")
    if part.is_cut and not (part.in_frames or part.rate):
        raise UnusableClip("it is a folder of frames, so a range in seconds needs an fps column")
    with open_footage(paths[0]) as first:
        size = first.size

    def pixels(path: Path) -> Tensor:
        with open_footage(path, WHOLE, background) as picture:
            if picture.size != size:
                raise UnusableClip(f"its frames differ in size: {paths[0].name} and {path.name}")
            return next(picture._frames).pixels()

    rate = part.rate or 1
    part = _checked_range(part, len(paths) / rate, rate)
    frames = (Frame(count / rate, partial(pixels, path)) for count, path in enumerate(paths, 1))
    seconds = _length(part, len(paths) / rate, rate) if part.rate else None
    footage = Footage(size, seconds, False, _frames_in_range(frames, part), bool(part.rate))
    return _cropped_to_box(footage, size, part)


@contextmanager
def _video(file: BinaryIO, part: Part, background: int) -> Iterator[Footage]:
    with open_container(file) as container:
        video = VideoStream(container, background)
        part = _checked_range(part, video.seconds, video.rate)
        frames = _frames_in_range(video.frames(0 if part.in_frames else part.start), part)
        seconds = _length(part, video.seconds, video.rate)
        footage = Footage(video.shown, seconds, False, frames, rate=video.rate)
        yield _cropped_to_box(footage, video.stored, part)


def _checked_range(part: Part, seconds: float | None, rate: float) -> Part:
    """Return `part`, or refuse it if it does not lie within a clip of that length."""
    if not part.is_cut or seconds is None:
        return part
    unit = 1 / rate if part.in_frames else 1
    start, end = part.start * unit, seconds if part.end is None else part.end * unit
    slack = 1.5 / rate if part.in_frames else RANGE_SLACK
    if start < seconds and end <= seconds + slack:
        return part
    # Listings of clips that are already cut often keep the range in the video that they came from.
    if part.end is not None and abs(end - start - seconds) <= slack:
        return part._replace(start=0, end=None)
    if start < seconds and end <= seconds + RANGE_OVERSHOOT:
        return part
    raise UnusableClip(
        f"its range goes past its end: {start:g} to {end:g} s, of {seconds:g} s. start and end are "
        "seconds, and start_frame and end_frame are frames"
    )


def _length(part: Part, seconds: float | None, rate: float) -> float | None:
    unit = 1 / rate if part.in_frames else 1
    end = seconds if part.end is None else part.end * unit
    return None if end is None else end - part.start * unit


def _frames_in_range(frames: Iterator[Frame], part: Part) -> Iterator[Frame]:
    """Yield the frames in `part`'s range, with their times counted from its start."""
    origin = 0 if part.in_frames else part.start
    for count, (until, pixels) in enumerate(frames, 1):
        reached = count if part.in_frames else until
        if part.start and reached <= part.start + TOLERANCE:
            origin = max(origin, until)
        elif part.end is not None and reached >= part.end - TOLERANCE:
            yield Frame((until if part.in_frames else min(until, part.end)) - origin, pixels)
            return
        else:
            yield Frame(until - origin, pixels)


def _cropped_to_box(footage: Footage, stored: Size, part: Part) -> Footage:
    if not part.box:
        return footage
    left, right, top, bottom = part.box
    if right > stored.width or bottom > stored.height:
        raise UnusableClip(
            f"its crop lies outside it: {list(part.box)}, of {stored.width}×{stored.height} pixels"
        )

    def cropped(pixels: Callable[[], Tensor]) -> Tensor:
        return pixels()[:, top:bottom, left:right]

    size = Size(
        footage.size.height * (bottom - top) / stored.height,
        footage.size.width * (right - left) / stored.width,
    )
    frames = (Frame(until, partial(cropped, pixels)) for until, pixels in footage._frames)
    return replace(footage, size=size, _frames=frames)
