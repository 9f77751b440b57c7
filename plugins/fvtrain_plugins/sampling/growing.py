"""A video that is written while it is made, and that plays however its writing ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import av
from torch import Tensor

from fvtrain.system.outputs import append_file, writing_new
from fvtrain.system.signals import deferring_stop_signals
from fvtrain_plugins.sampling.media import encoding

# A plain mp4 has its index at the end. Here each second of video comes with its own.
FRAGMENTED = {
    "movflags": "empty_moov+delay_moov+default_base_moof+skip_trailer",
    "frag_duration": "1000000",
    "flush_packets": "1",
}


class GrowingVideo:
    """It lies in `folder` as NUMBER.part.mp4, with the first free number from `number` on."""

    def __init__(self, folder: Path, number: int) -> None:
        self._names = (folder / f"{free:05d}.part.mp4" for free in count(number))
        self.path: Path | None = None  # once it has frames
        self._encoded = bytearray()

    @contextmanager
    def appending(self, fps: float, caption: str) -> Iterator[Callable[[Tensor], None]]:
        """Yield what appends frames [3, F, H, W]."""
        # FFmpeg writes to memory, so that the file only ever gets whole fragments.
        memory = SimpleNamespace(write=self._encoded.extend)
        try:
            with encoding(memory, fps, caption, FRAGMENTED) as encode:

                def append(frames: Tensor) -> None:
                    encode(frames)
                    self._store()

                yield append
        except OSError:
            raise  # a fragment is lost, so no later one may follow
        except BaseException:
            with suppress(OSError):
                self._store()
            raise
        self._store()

    def copy_to(self, path: Path) -> None:
        """As a plain mp4, whose length every reader finds. Nothing is encoded again."""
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

    def _store(self) -> None:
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
