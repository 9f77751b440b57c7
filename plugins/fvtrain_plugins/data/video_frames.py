"""Decodes a video stream into the pictures that a player shows, with the time of each."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, dropwhile
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.stream import Disposition
from av.video.frame import PictureType
from av.video.reformatter import Colorspace
from torch import Tensor

from fvtrain_plugins.data import video_filters
from fvtrain_plugins.data.media_files import UnusableClip
from fvtrain_plugins.data.sizes import Size
from fvtrain_plugins.data.video_filters import BT2020, PEAK_NITS, UNTAGGED

HIGH_DEFINITION = Size(720, 1280)
INDEXED_FORMATS = ("mov", "matroska")  # in others, a seek may land past its target
SEEK_MARGIN = 1  # seconds, as a key frame is stored ahead of some that are shown before it
MAX_B_FRAMES = 16  # in a row, as H.264 allows
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop WebM's transparency


class Frame(NamedTuple):
    until: float  # when it ends, in seconds from the clip's first frame
    pixels: Callable[[], Tensor]  # [3, H, W] in uint8. Lazy, so a skipped frame costs less


class VideoStream:
    def __init__(self, container: Any, background: int) -> None:
        self.background = background  # the grey behind transparency
        streams = container.streams.video
        moving = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
        if not moving:
            raise UnusableClip("it has no video stream")
        self.container, self.stream = container, moving[0]
        self.decoder = _decoder(self.stream)
        self.decoded = self._decode()
        self.first = self._next_frame()
        is_dolby = self.decoder.name == "hevc" and self.decoder.codec_tag in ("dvh1", "dvhe")
        if is_dolby and self.first.color_trc == UNTAGGED:
            raise UnusableClip("it is in Dolby Vision's own colours: export it as HDR10 or SDR")
        self.turn = _Orientation.of(self.first)
        stored = Size(self.first.height, self.first.width)
        shown = Size(stored.height, stored.width * float(self.stream.sample_aspect_ratio or 1))
        self.stored, self.shown = self.turn.upright(stored), self.turn.upright(shown)
        self.seconds = container.duration / av.time_base if container.duration else None
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 25)

    def frames(self, start: float = 0) -> Iterator[Frame]:
        """Yield the frames from the one on show at `start` seconds, or from an earlier one."""
        unit, shown, until = float(self.stream.time_base or 0), self.first, 0.0
        if start > SEEK_MARGIN and self.container.format.name.startswith(INDEXED_FORMATS):
            target = self.first.pts + int((start - SEEK_MARGIN) / unit)
            self.container.seek(target, stream=self.stream)
            self.decoder.flush_buffers()
            self.decoded = self._decode()
            shown = self._next_frame()
            until = (shown.pts - self.first.pts) * unit
        # AVI stores no times of display, and FFmpeg's guesses at them are out of order.
        clock, before = "dts" if self.container.format.name == "avi" else "pts", None
        for following in chain(self.decoded, [None]):
            begins, ends = getattr(shown, clock), getattr(following, clock, None)
            if begins is not None and ends is not None and ends > begins:
                until += (ends - begins) * unit
            else:
                until += (shown.duration or 0) * unit or 1 / self.rate
            yield Frame(until, partial(self._pixels, before, shown, following))
            before, shown = shown, following

    def _next_frame(self) -> Any:
        if (frame := next(self.decoded, None)) is None:
            raise UnusableClip("it has no frames")
        return frame

    def _decode(self) -> Iterator[Any]:
        packets = self.container.demux(self.stream)
        # A broadcast may begin between key frames, and flags whole packets where two were joined.
        if is_broadcast := self.container.format.name in ("mpeg", "mpegts"):
            packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
        held = []  # B-frames draw on the frame that follows them, and so share its damage
        for packet in packets:
            frames = self.decoder.decode(packet)
            is_corrupt = any(frame.is_corrupt for frame in frames)
            if is_corrupt or (packet.is_corrupt and not is_broadcast):
                raise UnusableClip("it is damaged: FFmpeg finds a frame corrupt")
            for frame in frames:
                held.append(frame)
                if frame.pict_type != PictureType.B or len(held) > MAX_B_FRAMES:
                    yield from held
                    held = []
        yield from held

    def _pixels(self, before: Any, frame: Any, after: Any) -> Tensor:
        if frame.interlaced_frame:
            frame = video_filters.deinterlaced(before, frame, after)
        pixels = torch.from_numpy(_rgb(frame, self.background)).permute(2, 0, 1)
        pixels = pixels.mT if self.turn.transposes else pixels
        return pixels.flip(self.turn.flipped_axes) if self.turn.flipped_axes else pixels


def _decoder(stream: Any) -> Any:
    decoder = stream.codec_context
    if decoder is None:
        raise UnusableClip("it cannot be read: FFmpeg has no decoder for it")
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in ALPHA_DECODERS:
        return av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
    if decoder.name == "mjpeg":  # it marks no frame as corrupt
        decoder.options = {"err_detect": "explode"}
    return decoder


def _rgb(frame: Any, background: int) -> Any:
    """Return [H, W, 3] in uint8 and BT.709's colours."""
    primaries, transfer = frame.color_primaries, frame.color_trc
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    if video_filters.needs_grading(primaries, transfer):
        deep = frame.reformat(
            format="rgba64le" if has_alpha else "rgb48le", src_colorspace=_guessed_matrix(frame)
        )
        levels = video_filters.graded(deep, primaries, transfer).to_ndarray()
        levels = (levels >> 8).astype(np.uint8)
    else:
        layout = "rgba" if has_alpha else "rgb24"
        levels = frame.to_ndarray(format=layout, src_colorspace=_guessed_matrix(frame))
    if has_alpha:
        opacity = levels[..., 3:] / np.float32(255)
        return (levels[..., :3] * opacity + background * (1 - opacity)).round().astype(np.uint8)
    return levels


def _guessed_matrix(frame: Any) -> Colorspace | None:
    """Guess the matrix of an untagged file as players do. FFmpeg would always take BT.601."""
    if frame.colorspace != UNTAGGED:
        return None
    if frame.color_primaries == BT2020 or frame.color_trc in PEAK_NITS:
        return Colorspace.BT2020
    is_large = frame.height >= HIGH_DEFINITION.height or frame.width >= HIGH_DEFINITION.width
    return Colorspace.ITU709 if is_large else None


class _Orientation(NamedTuple):
    """One of the eight orientations. Phones store upright video sideways, and selfies mirrored."""

    transposes: bool = False
    flipped_axes: tuple[int, ...] = ()  # after that

    @classmethod
    def of(cls, frame: Any) -> "_Orientation":
        tag = frame.side_data.get("DISPLAYMATRIX")
        if tag is None:
            return cls()
        # It shows the stored point (x, y) at (a·x + c·y, b·x + d·y).
        (a, b, _), (c, d, _), _ = np.frombuffer(tag, np.int32).reshape(3, 3).tolist()
        transposes = abs(b) > abs(a)
        down, right = (b, c) if transposes else (d, a)
        return cls(transposes, tuple(axis for axis, sign in ((1, down), (2, right)) if sign < 0))

    def upright(self, size: Size) -> Size:
        return Size(size.width, size.height) if self.transposes else size
