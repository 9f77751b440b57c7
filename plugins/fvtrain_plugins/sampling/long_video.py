"""Makes a causal model's video of any length, a chunk at a time and in constant memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.model.past import Past
from fvtrain_plugins.model.sampler import Sampler
from fvtrain_plugins.model.sampler_state import Stream
from fvtrain_plugins.model.services import CHECKPOINT, SAMPLER, negative_for, sampler_of
from fvtrain_plugins.protocols.abilities import Describes
from fvtrain_plugins.protocols.family import StreamingCodec, family_of, require_of_codec
from fvtrain_plugins.protocols.images import image_fields, images_of
from fvtrain_plugins.sampling.finite import finite_latents
from fvtrain_plugins.sampling.held_controls import HeldControls
from fvtrain_plugins.sampling.request import Request

ENDLESS = 2**40  # frames: two thousand years, at 16 a second


def can_stream(run: Run, sampler: Sampler) -> bool:
    """Whether the model is causal, and takes no image that is encoded for the whole video."""
    images = images_of(run)
    conditions_every_frame = images is not None and not images.replaces and bool(image_fields(run))
    return sampler.causal is not None and not conditions_every_frame


def clip_frames(run: Run) -> int:
    """Return the length, in pixel frames, of the videos that the model was trained on."""
    require_of_codec(run, "a length in frames", "stride")
    return video_shape(run)[0]


class LongVideo:
    """A video of `frames` pixel frames, sampled up to the end of their last chunk."""

    def __init__(self, run: Run, frames: int, sampler: Sampler | None = None) -> None:
        self.run, self.frames = run, frames
        self.sampler, family = sampler or sampler_of(run).sampler, family_of(run)
        assert self.sampler.causal is not None
        self.causal, self.stride = self.sampler.causal, family.codec.stride[0]
        self.clip = family.latent_shape[1]
        self.latent_frames = self.causal.chunk_from(frames, self.stride)
        if self.latent_frames > self.clip:
            self.causal = causal_for_long_video(run, self.causal, self.clip, run.note)
            self.sampler = replace(self.sampler, causal=self.causal)

    def decoder(self) -> Callable[[Tensor], Tensor]:
        require_of_codec(self.run, "streaming", "decoder")
        return cast(StreamingCodec, family_of(self.run).codec).decoder()

    def check_switching(self) -> None:
        if not self.sampler.context_pass:
            raise UsageError("a new prompt builds the cache again, so it needs the context pass")

    def switch_at(self, seconds: float) -> int:
        """Return the latent frame at which a prompt for that time takes over."""
        self.check_switching()
        fps = family_of(self.run).codec.fps
        frame = self.causal.chunk_from(math.ceil(round(seconds * fps, 6)), self.stride)
        if frame >= self.latent_frames:
            raise UsageError(
                f"--switch {seconds:g}: no chunk begins that late in {self.frames} frames at "
                f"{fps:g} a second"
            )
        return frame

    def held_controls(self, request: Request) -> HeldControls:
        return HeldControls(self.run, request.fields, len(request.text), self.causal.chunk_frames)

    @torch.no_grad()
    def latents(
        self,
        request: Request,
        schedule: str,
        switches: Mapping[int, Tensor] | None = None,
        held: HeldControls | None = None,
    ) -> Iterator[Tensor]:
        """Yield the chunks. `switches` has each later text [1, L, D] by its first frame.

        The caller may add to `switches`, and set `held`, between two chunks.
        """
        sampler, switches = self.sampler, {} if switches is None else switches
        negative, held = (
            negative_for(self.run, sampler.guidance),
            held or self.held_controls(request),
        )
        stream = partial(sampler.stream, negative=negative, chunk_extras=held)
        recached = partial(sampler.recached, negative=negative, chunk_extras=held)
        condition, state, past = request.given_condition(), Stream(), Past(self.causal)
        while (start := state.frames) < self.latent_frames:
            # Noise is drawn a clip at a time, so that videos of any length begin alike.
            number, first = divmod(start, self.clip)
            length = min(self.clip - first, self.latent_frames - start)
            noise = partial(_noise, request.continued(number), slice(first, first + length))
            if start in switches:
                condition = condition.with_text(switches[start].to(self.run.device))
                if start:
                    state = recached(past, condition, noise, schedule)
            for chunk in stream(condition, noise, schedule, state):
                past.add(finite_latents(self.run, chunk, condition))
                held.keep_only(past.visible_chunks())
                yield chunk
                if state.frames in switches:
                    break


def causal_for_long_video(
    run: Run, causal: Causal, clip: int, note: Callable[[str], None]
) -> Causal:
    """Keep the distances between frames to those within a clip, which the model has learned."""
    if causal.window is None:
        note(
            f"the model has no window, so a chunk sees {clip} latent frames, as in its "
            "training; plugins.sampler.window sets another"
        )
        return replace(causal, window=clip)
    if causal.sink and not causal.relative and _may_move_sink(run):
        note(
            "the video is longer than the model's clips, so the sink moves along with the window; "
            "--set plugins.sampler.positions=absolute leaves it at the start"
        )
        # Not within the first clip, which must begin as a shorter video does.
        return replace(causal, relative=True, relative_from=clip)
    return causal


def _may_move_sink(run: Run) -> bool:
    """Not if the user chose absolute positions, or the model has learned long videos with them."""
    checkpoint, family = run.find(CHECKPOINT), family_of(run)
    if run.recipe.is_own(run.key_of(SAMPLER, "positions")):
        return False
    if checkpoint and "long_tuning" in checkpoint.state["recipe"]["plugins"]:
        return False
    role = sampler_of(run).student.experts[0].role
    return isinstance(family, Describes) and family.describe(run, role).relative_positions


def _noise(request: Request, frames: slice, purpose: str) -> Tensor:
    return request.noise(purpose)[:, :, frames]
