"""A KV cache that is written in place, so that no call without gradient copies its history."""

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.model.causal import Cache, Causal, KeyValue, KvCache, KvSlots


class RollingCache(KvCache):
    """A `KvCache` with a slot for each frame: the sink's first, then a ring for the window's.

    A chunk overwrites exactly the frames that have left its window, so nothing is moved.
    A call with gradient gets `history`, which no later write changes.
    """

    def __init__(self, causal: Causal, frames: int) -> None:
        """`frames` is the expected length of the video. The cache grows if more frames come."""
        super().__init__(causal)
        self._slots = min(frames, causal.window or frames)
        self._layers: list[KeyValue] = []  # each [B, heads, tokens, D], and laid out token by token
        self._frame_tokens = 0
        self._rooms: dict[tuple[int, int], KvSlots] = {}  # the current chunk's, by layer and rows

    def append(self, layers: list[KeyValue]) -> None:
        if any(key.requires_grad for key, _ in layers):
            raise UsageError("a RollingCache cannot pass gradient on: history_gradient needs Cache")
        if not self._layers:
            self._frame_tokens = layers[0][0].shape[2] // self.causal.chunk_frames
            self._layers = [(self._empty(key), self._empty(value)) for key, value in layers]
        for layer, chunk in enumerate(layers):
            self._room(layer, len(chunk[0])).fill(chunk)
        self.start += self.causal.chunk_frames
        self._rooms = {}

    def history(self, layer: int, rows: int) -> list[KeyValue]:
        pieces = []
        for frames in self.causal.history(self.start):
            for place, _ in self._places(frames):
                # Without `.data`, autograd would take a write to any slot for a change of these.
                key, value = (stored.data[:rows, :, place] for stored in self._layers[layer])
                if self.causal.window is not None and torch.is_grad_enabled():
                    key, value = key.clone(), value.clone()
                pieces.append((key, value))
        return pieces

    def room(self, layer: int, rows: int) -> KvSlots | None:
        if not self._layers or torch.is_grad_enabled():
            return None
        return self._room(layer, rows)

    def immutable(self) -> Cache:
        """Return a `Cache` with the same history."""
        cache, size = Cache(self.causal), self.causal.chunk_frames
        for first in range(0, self.start, size):
            # Where a frame has been overwritten this copies another, which no later chunk sees.
            places = [place for place, _ in self._places(range(first, first + size))]
            cache.append(
                [(_copy(key, places), _copy(value, places)) for key, value in self._layers]
            )
        return cache

    def _room(self, layer: int, rows: int) -> KvSlots:
        if (layer, rows) not in self._rooms:
            end = self.start + self.causal.chunk_frames
            used = min(end, self.causal.window or end)
            if used > self._slots:
                self._grow(min(2 * used, self.causal.window or 2 * used))
            keys, values = (
                stored[:rows, :, : used * self._frame_tokens] for stored in self._layers[layer]
            )
            self._rooms[layer, rows] = KvSlots(keys, values, self._places(range(self.start, end)))
        return self._rooms[layer, rows]

    def _places(self, frames: range) -> list[tuple[slice, slice]]:
        """Split `frames` into contiguous slots: each run's tokens in the cache and in `frames`."""
        window, sink, size = self.causal.window, self.causal.sink, self._frame_tokens
        places, frame = [], frames.start
        while frame < frames.stop:
            slot, count = frame, frames.stop - frame
            if window is not None:
                if frame >= window:
                    slot = sink + (frame - sink) % (window - sink)
                count = min(count, window - slot)
            stored, offset, tokens = slot * size, (frame - frames.start) * size, count * size
            places.append((slice(stored, stored + tokens), slice(offset, offset + tokens)))
            frame += count
        return places

    def _empty(self, like: Tensor) -> Tensor:
        batch, heads, _, head_size = like.shape
        tokens = self._slots * self._frame_tokens
        return like.new_empty((batch, tokens, heads, head_size)).transpose(1, 2)

    def _grow(self, slots: int) -> None:
        self._slots = slots
        for layer, (keys, values) in enumerate(self._layers):
            self._layers[layer] = self._empty(keys), self._empty(values)
            for larger, old in zip(self._layers[layer], (keys, values), strict=True):
                larger[:, :, : old.shape[2]] = old


def _copy(slots: Tensor, places: list[slice]) -> Tensor:
    return torch.cat([slots[:, :, place] for place in places], dim=2)
