"""What a causal model may look at, and the cache that holds it between chunks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Keys and values of one layer, each [B, heads, tokens, head size].
KeyValue = tuple[Tensor, Tensor]


def first_rows(pair: KeyValue, rows: int) -> KeyValue:
    """Where rollouts are batched, those that have exited drop off the batch's end."""
    return pair if len(pair[0]) == rows else (pair[0][:rows], pair[1][:rows])


@dataclass(frozen=True)
class Causal:
    """Frames come in chunks. `window` counts the current chunk and the `sink` first frames."""

    chunk_frames: int
    window: int | None = None
    sink: int = 0

    def history(self, start: int) -> list[range]:
        """The earlier frames that the chunk beginning at frame `start` sees."""
        recent = 0 if self.window is None else start + self.chunk_frames - self.window + self.sink
        if recent <= self.sink:
            return [range(start)] if start else []
        return [frames for frames in (range(self.sink), range(recent, start)) if frames]


@dataclass(frozen=True)
class Features:
    """What a forward over one chunk leaves behind."""

    hidden: Tensor
    layers: list[KeyValue]


class Cache:
    """One model's memory of one rollout.

    No stored tensor is ever written to, so recomputation in a backward pass finds what its
    forward saw. This is a plain class because FSDP copies dicts and dataclasses on entry.
    """

    def __init__(self, causal: Causal) -> None:
        self.causal = causal
        self.start = 0
        self.latest: Features | None = None
        self.text: dict[Any, list[KeyValue]] = {}
        self._chunks: dict[int, list[KeyValue]] = {}

    def take_features(self) -> Features:
        features, self.latest = self.latest, None
        assert features is not None, "no forward has used this cache"
        return features

    def append(self, layers: list[KeyValue]) -> None:
        """Store the current chunk, move on to the next, and evict what it cannot see."""
        self._chunks[self.start] = layers
        self.start += self.causal.chunk_frames
        self._chunks = {first: self._chunks[first] for first, _ in self._visible()}

    def history(self, layer: int, rows: int) -> list[KeyValue]:
        pieces = []
        for first, frames in self._visible():
            key, value = first_rows(self._chunks[first][layer], rows)
            if len(frames) < self.causal.chunk_frames:
                per_frame = key.shape[2] // self.causal.chunk_frames
                tokens = slice(frames.start * per_frame, frames.stop * per_frame)
                key, value = key[:, :, tokens], value[:, :, tokens]
            pieces.append((key, value))
        return pieces

    def _visible(self) -> list[tuple[int, range]]:
        """Each visible chunk's first frame, with the frames within it that are visible."""
        size = self.causal.chunk_frames
        return [
            (first, range(max(frames.start - first, 0), min(frames.stop - first, size)))
            for frames in self.causal.history(self.start)
            for first in range(frames.start // size * size, frames.stop, size)
        ]
