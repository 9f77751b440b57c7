"""What a causal model may look at, and the cache that holds it between chunks."""

import math
from dataclasses import dataclass, field

from torch import Tensor

# Keys and values of one layer, each [B, heads, tokens, head size].
KeyValue = tuple[Tensor, Tensor]
# What one layer's cross-attention reads: the text's keys and values, and then any image's.
Context = tuple[Tensor, ...]


def first_rows(pair: KeyValue, rows: int) -> KeyValue:
    """Keep the first `rows` samples. Batched rollouts that have exited drop off the end."""
    return pair if len(pair[0]) == rows else (pair[0][:rows], pair[1][:rows])


@dataclass(frozen=True)
class Causal:
    """Frames come in chunks. `window` counts the current chunk and the `sink` first frames.

    With `relative`, the sink is seen as if it lay just before the window's other frames.
    """

    chunk_frames: int
    window: int | None = None
    sink: int = 0
    relative: bool = False
    # The first frame at which it is. Stored records of sampling jobs hold this class's `repr`.
    relative_from: int = field(default=0, repr=False)

    def chunk_from(self, frame: int, stride: int) -> int:
        """The first latent frame of the first chunk at or after that pixel frame."""
        latent = math.ceil((frame - 1) / stride) + 1 if frame else 0
        return math.ceil(latent / self.chunk_frames) * self.chunk_frames

    def evicted(self, start: int) -> int:
        """How many frames after the sink the chunk beginning at frame `start` no longer sees."""
        return 0 if self.window is None else max(0, start + self.chunk_frames - self.window)

    def history(self, start: int) -> list[range]:
        """The earlier frames that the chunk beginning at frame `start` sees."""
        if not (evicted := self.evicted(start)):
            return [range(start)] if start else []
        recent = range(self.sink + evicted, start)
        return [frames for frames in (range(self.sink), recent) if frames]

    def sink_moves(self, start: int) -> int:
        """How many frames the sink's positions are shifted by, for the chunk at `start`."""
        is_relative = self.relative and start >= self.relative_from
        return self.evicted(start) if is_relative and self.sink else 0


@dataclass(frozen=True)
class Features:
    """One chunk's hidden states, keys and values. The next forward may overwrite `layers`."""

    hidden: Tensor
    layers: list[KeyValue]


class KvSlots:
    """A layer's keys and values, with free slots for the current chunk. Plain, as `KvCache` is."""

    def __init__(self, keys: Tensor, values: Tensor, places: list[tuple[slice, slice]]) -> None:
        """Each of `places` pairs a slice of the slots with the slice of the chunk that fills it."""
        self.keys, self.values = keys, values
        self._parts = [((keys[:, :, at], values[:, :, at]), tokens) for at, tokens in places]

    def fill(self, chunk: KeyValue) -> KeyValue:
        """Store the chunk, and return it, as a view if possible so that `chunk` may be freed."""
        if len(self._parts) > 1:
            for part, tokens in self._parts:
                part[0].copy_(chunk[0][:, :, tokens])
                part[1].copy_(chunk[1][:, :, tokens])
            return chunk
        ((whole, _),) = self._parts
        if chunk is not whole:
            whole[0].copy_(chunk[0])
            whole[1].copy_(chunk[1])
        return whole


class KvCache:
    """One model's memory of one rollout, as the sampler and a causal model use it.

    It must be a plain class, because FSDP copies dicts and dataclasses on entry.
    """

    def __init__(self, causal: Causal) -> None:
        self.causal = causal
        self.start = 0  # the current chunk's first frame
        self.latest: Features | None = None  # set by each forward
        self.text: dict[object, list[Context]] = {}  # by model

    def take_features(self) -> Features:
        """Return `latest`, and clear it."""
        features, self.latest = self.latest, None
        assert features is not None, "no forward has used this cache"
        return features

    def append(self, layers: list[KeyValue]) -> None:
        """Store the current chunk, move on to the next, and evict what it cannot see."""
        raise NotImplementedError

    def history(self, layer: int, rows: int) -> list[KeyValue]:
        """Return the earlier keys and values that the current chunk sees, for `rows` samples."""
        raise NotImplementedError

    def room(self, layer: int, rows: int) -> KvSlots | None:
        """Return a writable view of the layer's history, or None if it has to be copied."""
        return None

    def detach(self) -> None:
        """Cut the gradient to the stored chunks, and forget the text, which may now change."""
        self.text = {}


class Cache(KvCache):
    """A `KvCache` that never writes to a tensor, so recomputation finds what its forward saw.

    `start` may be moved forward. The skipped frames are then missing from the history.
    """

    def __init__(self, causal: Causal) -> None:
        super().__init__(causal)
        self._chunks: dict[int, list[KeyValue]] = {}

    def append(self, layers: list[KeyValue]) -> None:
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

    def detach(self) -> None:
        super().detach()
        for first, layers in self._chunks.items():
            self._chunks[first] = [(key.detach(), value.detach()) for key, value in layers]

    def _visible(self) -> list[tuple[int, range]]:
        """Each visible chunk's first frame, with the frames within it that are visible."""
        size = self.causal.chunk_frames
        return [
            (first, range(max(frames.start - first, 0), min(frames.stop - first, size)))
            for frames in self.causal.history(self.start)
            for first in range(frames.start // size * size, frames.stop, size)
            if first in self._chunks
        ]
