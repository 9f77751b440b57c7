"""Writes long videos while they are made, into files that play even if that is interrupted."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import av
from torch import Tensor

from fvtrain import Run
from fvtrain.system.outputs import append_file, writing_new
from fvtrain.system.signals import deferring_stop_signals
from fvtrain_plugins.api import family_of
from fvtrain_plugins.sampling.media import encoding
from fvtrain_plugins.sampling.progress import progress
from fvtrain_plugins.sampling.video_stream import VideoStream

# A plain mp4 has its index at the end. A fragmented one has an index for each second.
FRAGMENTED = {
    "movflags": "empty_moov+delay_moov+default_base_moof+skip_trailer",
    "frag_duration": "1000000",
    "flush_packets": "1",
}


class GrowingVideo:
    """The file NUMBER.part.mp4 in `folder`, with the first free number from `number` on."""

    def __init__(self, folder: Path, number: int) -> None:
        self._names = (folder / f"{free:05d}.part.mp4" for free in count(number))
        self.path: Path | None = None  # once it has frames
        self._encoded = bytearray()

    @contextmanager
    def appending(self, fps: float, caption: str) -> Iterator[Callable[[Tensor], None]]:
        """Yield a function that appends frames [3, F, H, W]."""
        # FFmpeg writes to memory, so that the file only ever gets whole fragments.
        memory = SimpleNamespace(write=self._encoded.extend)
        try:
            with encoding(memory, fps, caption, FRAGMENTED) as encode:

                def append(frames: Tensor) -> None:
                    encode(frames)
                    self._flush()

                yield append
        except OSError:
            raise  # a fragment is lost, so no later one may follow
        except BaseException:
            with suppress(OSError):
                self._flush()
            raise
        self._flush()

    def copy_to(self, path: Path) -> None:
        """Remux it into a plain mp4, whose length every reader finds."""
        assert self.path is not None
        with (
            self.path.open("rb") as fragments,
            av.open(fragments, "r") as source,
            path.open("wb") as file,
            av.open(file, "w", format="mp4") as target,
        ):
            target.metadata["title"] = source.metadata.get("title", "")
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:  # the last only marks the end
                    packet.stream = stream
                    target.mux(packet)

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        self.path = None

    def _flush(self) -> None:
        if not self._encoded:
            return
        # A stop signal waits, or these fragments could be stored a second time on the way out.
        with deferring_stop_signals():
            if self.path:
                append_file(self.path, bytes(self._encoded))
            else:
                with writing_new(self._names) as (path, draft):
                    draft.write_bytes(self._encoded)
                self.path = path
            self._encoded.clear()


class Speed(NamedTuple):
    """One video's speed. Loading and the first prompt do not count, and writing does."""

    frames_per_second: float
    seconds_to_first_frame: float

    def __str__(self) -> str:
        first = self.seconds_to_first_frame
        return f"{self.frames_per_second:.1f} a second, and the first after {first:.2f} s"


def write_streamed(
    run: Run,
    stream: VideoStream,
    frames: int,
    switches: Mapping[int, str],
    files: Mapping[int, tuple[GrowingVideo, str]],
) -> Speed:
    """Stream a batch into `files`, which has a file and a caption for some of its rows.

    `switches` has each later prompt by its first latent frame.
    """
    fps, started, first_frame = family_of(run).codec.fps, time.perf_counter(), 0.0
    with ExitStack() as stack:
        appends = {
            row: stack.enter_context(file.appending(fps, caption))
            for row, (file, caption) in files.items()
        }
        advance = stack.enter_context(progress(run, "sampling", frames, "frames"))
        for chunk in stream:
            first_frame = first_frame or time.perf_counter() - started
            for row, append in appends.items():
                append(chunk[row].transpose(0, 1))
            advance(chunk.shape[1])
            if stream.latent_frames in switches:
                stream.set_prompt(switches[stream.latent_frames])
    return Speed(frames / (time.perf_counter() - started), first_frame)
