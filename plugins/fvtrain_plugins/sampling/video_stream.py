"""A causal model's video, as an iterator over its chunks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fvtrain import RunError
from fvtrain.training.threads import using_threads
from fvtrain_plugins.api import family_of
from fvtrain_plugins.sampling.finite import finite_pixels
from fvtrain_plugins.sampling.long_video import LongVideo
from fvtrain_plugins.sampling.options import check_prompt
from fvtrain_plugins.sampling.request import Request


class VideoStream(Iterator[Tensor]):
    """Makes each chunk when it is asked for, and keeps none of them."""

    def __init__(
        self,
        video: LongVideo,
        request: Request,
        schedule: str,
        is_batch: bool,
        decode: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._video, self._is_batch = video, is_batch
        self._frames = self.latent_frames = 0  # so far
        self._switches: dict[int, Tensor] = {}
        self._held = video.held_controls(request)
        self._chunks = video.latents(request, schedule, self._switches, self._held)
        self._decode, self._is_broken = decode, False

    def set_prompt(self, prompt: str) -> None:
        """Go on with this prompt, from the next chunk."""
        self._video.check_switching()
        text = family_of(self._video.run).codec.encode_text([check_prompt(prompt)])
        self._switches.clear()
        self._switches[self.latent_frames] = text

    def set_control(self, name: str, row: Any) -> None:
        """Hold this row from the next chunk on: numbers, or some columns, as `{"left": 1}`.

        It may also be a row for each latent frame of that chunk. The last one then holds.
        """
        self._held.set(name, row)

    def __next__(self) -> Tensor:
        if self._is_broken:
            raise RunError("this stream was interrupted within a chunk; start another")
        if self.latent_frames == self._video.latent_frames:
            raise StopIteration
        self._is_broken = True  # until the chunk is in both the model's cache and the decoder's
        with torch.no_grad(), using_threads(self._video.run.settings.run.threads):
            chunk = next(self._chunks)
            self.latent_frames += chunk.shape[2]
            if self._decode:
                chunk = finite_pixels(
                    self._decode(chunk)[:, :, : self._video.frames - self._frames]
                )
        self._frames += chunk.shape[2]
        result, self._is_broken = frames_first(chunk, self._is_batch), False
        return result


def frames_first(videos: Tensor, is_batch: bool) -> Tensor:
    """Turn [B, C, F, H, W] into a copy [B, F, C, H, W] on the CPU, without B unless `is_batch`."""
    copy = videos.transpose(1, 2).to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy if is_batch else copy[0]
