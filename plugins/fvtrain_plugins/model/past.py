"""The latents of a long video that are needed to rebuild its KV cache."""

import torch
from torch import Tensor

from fvtrain_plugins.model.causal import Causal


class Past:
    """Holds the chunks that the next one sees, the last chunk, and the `keep` latest frames."""

    def __init__(self, causal: Causal, keep: int = 0) -> None:
        self.causal, self.keep = causal, keep
        self.frames = 0  # of the whole video so far
        self._chunks: dict[int, Tensor] = {}  # by their first frames

    def add(self, chunk: Tensor) -> None:
        self._chunks[self.frames] = chunk.detach()
        self.frames += self.causal.chunk_frames
        self._chunks = {first: self._chunks[first] for first in self._starts(self.keep)}

    def visible_chunks(self) -> dict[int, Tensor]:
        """The chunks that the next one needs, by first frame, oldest first."""
        return {first: self._chunks[first] for first in self._starts(0)}

    def latest(self) -> Tensor:
        """The `keep` latest frames."""
        return self.joined()[:, :, -self.keep :]

    def joined(self) -> Tensor:
        """All the held chunks, as [B, C, frames, H, W]."""
        return torch.cat(list(self._chunks.values()), dim=2)

    def restore(self, frames: int, joined: Tensor) -> None:
        """Load the saved `joined()` of a video that has `frames` frames."""
        self.frames = frames
        chunks = joined.split(self.causal.chunk_frames, dim=2)
        self._chunks = dict(zip(self._starts(self.keep), chunks, strict=True))

    def _starts(self, keep: int) -> list[int]:
        """The first frame of each chunk that must be held."""
        size = self.causal.chunk_frames
        latest = range(max(0, self.frames - max(keep, size)), self.frames)
        wanted = [*self.causal.history(self.frames), latest]
        return sorted({frame // size * size for frames in wanted for frame in frames})
