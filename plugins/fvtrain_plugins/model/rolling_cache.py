"""A KV cache that is written in place, so that no call without gradient copies its history."""

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.model.causal import Cache, Causal, Context, Features, KeyValue, KvSlots


class RollingCache:
    """A `KvCache` with a slot for each frame: the sink's first, then a ring for the window's.

    A chunk's slots are those of the very frames that it can no longer see, so nothing is moved.
    A call with gradient gets `history`, which no later write changes.
    """

    def __init__(self, causal: Causal, frames: int) -> None:
        """`frames` is how many it expects. It grows if more come."""
        self.causal, self.start = causal, 0
        self.latest: Features | None = None
        self.text: dict[object, list[Context]] = {}
        self._slots = min(frames, causal.window or frames)
        self._layers: list[KeyValue] = []  # each [B, heads, tokens, D], and laid out token by token
        self._per_frame = 0
        self._rooms: dict[tuple[int, int], KvSlots] = {}  # the current chunk's, by layer and rows

    def take_features(self) -> Features:
        features, self.latest = self.latest, None
        assert features is not None, "no forward has used this cache"
        return features

    def append(self, layers: list[KeyValue]) -> None:
        if any(key.requires_grad for key, _ in layers):
            raise UsageError("a RollingCache cannot pass gradient on: history_gradient needs Cache")
        if not self._layers:
            self._per_frame = layers[0][0].shape[2] // self.causal.chunk_frames
            self._layers = [(self._empty(key), self._empty(value)) for key, value in layers]
        for layer, own in enumerate(layers):
            self._room(layer, len(own[0])).fill(own)
        self.start += self.causal.chunk_frames
        self._rooms = {}

    def history(self, layer: int, rows: int) -> list[KeyValue]:
        pieces = []
        for frames in self.causal.history(self.start):
            for place, _ in self._places(frames):
                # `data`, or autograd would take a write to any other slot for a change of these.
                key, value = (each.data[:rows, :, place] for each in self._layers[layer])
                if self.causal.window is not None and torch.is_grad_enabled():
                    key, value = key.clone(), value.clone()
                pieces.append((key, value))
        return pieces

    def room(self, layer: int, rows: int) -> KvSlots | None:
        if not self._layers or torch.is_grad_enabled():
            return None
        return self._room(layer, rows)

    def detach(self) -> None:
        self.text = {}

    def immutable(self) -> Cache:
        """A `Cache` that goes on from here."""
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
                each[:rows, :, : used * self._per_frame] for each in self._layers[layer]
            )
            self._rooms[layer, rows] = KvSlots(keys, values, self._places(range(self.start, end)))
        return self._rooms[layer, rows]

    def _places(self, frames: range) -> list[tuple[slice, slice]]:
        """For each run of neighbouring slots: its tokens in the cache, and within `frames`."""
        window, sink, size = self.causal.window, self.causal.sink, self._per_frame
        places, frame = [], frames.start
        while frame < frames.stop:
            slot, count = frame, frames.stop - frame
            if window is not None:
                if frame >= window:
                    slot = sink + (frame - sink) % (window - sink)
                count = min(count, window - slot)
            own = frame - frames.start
            places.append(
                (slice(slot * size, (slot + count) * size), slice(own * size, (own + count) * size))
            )
            frame += count
        return places

    def _empty(self, like: Tensor) -> Tensor:
        batch, heads, _, head_size = like.shape
        tokens = self._slots * self._per_frame
        return like.new_empty((batch, tokens, heads, head_size)).transpose(1, 2)

    def _grow(self, slots: int) -> None:
        self._slots = slots
        for layer, (keys, values) in enumerate(self._layers):
            self._layers[layer] = self._empty(keys), self._empty(values)
            for larger, old in zip(self._layers[layer], (keys, values), strict=True):
                larger[:, :, : old.shape[2]] = old


def _copy(slots: Tensor, places: list[slice]) -> Tensor:
    return torch.cat([slots[:, :, place] for place in places], dim=2)
