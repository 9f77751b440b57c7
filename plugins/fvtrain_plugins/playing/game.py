"""One endless video that answers each of the page's requests with its next chunk."""

import io
from collections.abc import Collection

import PIL.Image
import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.api import JUDGE, Control
from fvtrain_plugins.playing.options import PlayOptions
from fvtrain_plugins.sampling.loading import open_model
from fvtrain_plugins.sampling.media import to_bytes
from fvtrain_plugins.sampling.video_stream import VideoStream

JPEG = {"quality": 92, "subsampling": 0}


class Game:
    def __init__(self, options: PlayOptions) -> None:
        self.options = options
        self.model = model = open_model("play", options.source, options.raw, options.overrides)
        if not (model.can_stream and model.sampler.causal):
            raise UsageError(
                "play needs a causal model, and none that sees an image in every frame"
            )
        self.chunk_frames = model.sampler.causal.chunk_frames
        self.schedule = model.checked_schedule(options.schedule)
        controls, judge = Control.all_of(model.run), model.run.find(JUDGE)
        if given := [control.name for control in controls if control.rest is None]:
            raise UsageError(f"play has no {given[0]} to give, which this model needs")
        self.controls = [control for control in controls if control.on_keys]
        self.first_prompt = options.prompt or (judge.prompts[0] if judge else "")
        if options.decoder:
            model.use_decoder(options.decoder)
        self._stream: VideoStream | None = None
        self._videos, self._prompt = 0, ""
        self._rows: dict[str, Tensor] = {}  # each control's latest

    def load(self) -> None:
        self.model.load_weights()
        self._start(self.first_prompt or "a video")  # so that a bad image is refused now

    def description(self) -> dict[str, object]:
        """What the page needs before the first chunk."""
        return {
            "prompt": self.first_prompt,
            "fps": self.options.fps or self.model.fps,
            "model": f"{self.schedule}, with {self.model.decoder_name}",
            "steers": bool(self.controls),
        }

    def stop(self) -> None:
        """The next chunk begins another video."""
        self._stream = None

    def next_chunk(self, prompt: str, keys: Collection[str]) -> Tensor:
        """Return frames [F, 3, H, W], made while `keys` are down."""
        if self._stream is None:
            self._stream, self._videos = self._start(prompt), self._videos + 1
        elif prompt != self._prompt:
            self._stream.set_prompt(prompt)
            self._prompt = prompt
        for control in self.controls:
            assert control.on_keys is not None
            rows = [self._rows[control.name]]
            for _ in range(self.chunk_frames):
                rows.append(control.on_keys(rows[-1], keys))
            self._stream.set_control(control.name, torch.stack(rows[1:]))
            self._rows[control.name] = rows[-1]
        return next(self._stream)

    def _start(self, prompt: str) -> VideoStream:
        options, self._prompt = self.options, prompt
        self._rows = {c.name: torch.tensor(c.rest, dtype=torch.float64) for c in self.controls}
        return self.model.stream(
            prompt,
            seed=options.seed,
            number=self._videos,
            image=options.image,
            schedule=self.schedule,
        )


def as_jpeg(frames: Tensor) -> bytes:
    """One picture, with the frames under each other."""
    levels, file = to_bytes(frames.transpose(0, 1)).flatten(0, 1), io.BytesIO()
    PIL.Image.fromarray(levels.numpy()).save(file, "JPEG", **JPEG)
    return file.getvalue()
