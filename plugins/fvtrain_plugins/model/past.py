"""The few latents of a long video from which its cache can be built again."""

import torch
from torch import Tensor

from fvtrain_plugins.model.causal import Causal


class Past:
    """It holds the chunks that the next one sees, the last chunk, and the `keep` latest frames."""

    def __init__(self, causal: Causal, keep: int = 0) -> None:
        self.causal, self.keep = causal, keep
        self.frames = 0  # of the whole video so far
        self._chunks: dict[int, Tensor] = {}  # by their first frames

    def add(self, chunk: Tensor) -> None:
        self._chunks[self.frames] = chunk.detach()
        self.frames += self.causal.chunk_frames
        self._chunks = {first: self._chunks[first] for first in self._firsts(self.keep)}

    def to_cache(self) -> dict[int, Tensor]:
        """The chunks that the next one needs, by their first frames, the oldest first."""
        return {first: self._chunks[first] for first in self._firsts(0)}

    def latest(self) -> Tensor:
        """The `keep` latest frames."""
        return self.joined()[:, :, -self.keep :]

    def joined(self) -> Tensor:
        """All that it holds, as [B, C, frames, H, W]."""
        return torch.cat(list(self._chunks.values()), dim=2)

    def restore(self, frames: int, joined: Tensor) -> None:
        """Become the past of a video of `frames` frames again."""
        self.frames = frames
        chunks = joined.split(self.causal.chunk_frames, dim=2)
        self._chunks = dict(zip(self._firsts(self.keep), chunks, strict=True))

    def _firsts(self, keep: int) -> list[int]:
        size = self.causal.chunk_frames
        latest = range(max(0, self.frames - max(keep, size)), self.frames)
        wanted = [*self.causal.history(self.frames), latest]
        return sorted({frame // size * size for frames in wanted for frame in frames})
