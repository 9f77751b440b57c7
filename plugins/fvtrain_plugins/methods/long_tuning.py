"""Streaming long tuning, from LongLive (Yang et al., arXiv 2509.22622).

Each sample of the batch is a stream that every update extends by one segment. Between steps only
latents are kept, and the cache is rebuilt from them with the student's current weights.
"""

import math
from collections.abc import Generator
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    DATA,
    ROLLOUT,
    SAMPLER,
    STREAMS,
    Control,
    Past,
    Stream,
    condition_of,
    family_of,
    image_fields,
    is_dry,
    require_of_codec,
    require_text_alone,
    sampler_of,
    shape_of,
)


class _Position(NamedTuple):
    """The position that all streams share in one update."""

    segment: int
    prompt_update: int  # the update whose data holds the current prompt


class LongTuning:
    """Continues rollouts from update to update, and has them scored one clip at a time."""

    provides = (STREAMS,)
    needs = (ROLLOUT, SAMPLER, DATA)

    class Options(Options):
        frames: Annotated[int, Field(gt=0, le=10**6)] = 240
        """The most latent frames of one stream."""
        overlap: PositiveInt | None = None
        """Old latent frames at the start of each scored clip but the first. Unset: one chunk."""
        switch_share: Annotated[float, Field(ge=0, le=1)] = 1.0
        """The share of streams whose prompt changes, once, at a random segment."""

    def __init__(self, options: Options) -> None:
        self.options = options
        # Both are keyed by a micro-batch's sample indices.
        self._pasts: dict[range, Past] = {}
        self._streams: dict[range, Stream] = {}
        self._origin = 0  # the update at which streams last restarted after a skipped update
        self._next_update = self._skipped_updates = 0

    @hookimpl
    def configure(self, run: Run) -> None:
        self.run = run

    @hookimpl
    def check(self, run: Run) -> None:
        _ = self.frames
        self._check_other_plugins(run)

    @cached_property
    def frames(self) -> int:
        """The length of a stream. The data asks for it in its own `check`, which may come first."""
        run, causal = self.run, sampler_of(self.run).causal
        if causal is None or causal.window is None:
            chunk_frames = ".".join(run.key_of(SAMPLER, "chunk_frames"))
            raise run.recipe.error(run.key_of(self), f"needs {chunk_frames} and window")
        self.causal, self.clip = causal, family_of(run).latent_shape[1]
        self.overlap = self.options.overlap or causal.chunk_frames
        if self.overlap % causal.chunk_frames or self.overlap >= self.clip:
            problem = f"must be whole chunks, and less than the clip's {self.clip} latent frames"
            raise run.recipe.error(run.key_of(self, "overlap"), problem)
        self.segments = self._count_segments(run)
        return self._start_of(self.segments)

    def first_frame(self, batch: Batch) -> int:
        return self._position(batch.update).segment * (self.clip - self.overlap)

    def _check_other_plugins(self, run: Run) -> None:
        table = run.key_of(self)
        if not sampler_of(run).sampler.context_pass:
            problem = "must be true for long_tuning, which builds caches again with it"
            raise run.recipe.error(run.key_of(SAMPLER, "context_pass"), problem)
        if run.get(ROLLOUT).reuses:
            problem = "must be 1 for long_tuning, where every update has a segment of its own"
            raise run.recipe.error(run.key_of(ROLLOUT, "reuse"), problem)
        if run.get(ROLLOUT).batches_critic:
            run.note_unused(run.key_of(ROLLOUT, "batch_critic"), "segments follow each other")
        if image_fields(run):
            raise run.recipe.error(table, "cannot go on from images, as later clips have none")
        require_text_alone(run, ".".join(table), or_controls=True)
        data = run.get(DATA)
        if hasattr(data, "largest_bucket") and data.largest_bucket():
            raise run.recipe.error(table, "needs one size for a whole stream, so no buckets")
        if family_of(run).codec.stride[0] > 1:
            require_of_codec(run, ".".join(table), "decode", "encode", "normalise")

    def _count_segments(self, run: Run) -> int:
        """Return the most that fit and are coprime to a step's updates, so the student sees all."""
        updates, new_frames = run.settings.run.critic_updates + 1, self.clip - self.overlap
        for count in range(1 + (self.options.frames - self.clip) // new_frames, 1, -1):
            if math.gcd(count, updates) == 1:
                return count
        fewest = next(count for count in range(2, updates + 2) if math.gcd(count, updates) == 1)
        problem = f"must be at least {self._start_of(fewest)}"
        raise run.recipe.error(run.key_of(self, "frames"), problem)

    def _start_of(self, segment: int) -> int:
        """Return the segment's first new frame."""
        return self.overlap + segment * (self.clip - self.overlap) if segment else 0

    @hookimpl
    def on_start(self, run: Run) -> None:
        run.note(f"  streams of {self.frames} latent frames, in {self.segments} segments")

    def _position(self, update: int) -> _Position:
        number, segment = divmod(update - self._origin, self.segments)
        number += self._origin  # so that no draw comes twice
        draw = self.run.random.at("prompt_switch", number)
        switch = 1 + draw.at("segment").integer(self.segments - 1)
        has_switched = segment >= switch and draw.uniform() < self.options.switch_share
        return _Position(segment, update - segment + (switch if has_switched else 0))

    def _restart_after_a_skip(self, run: Run) -> None:
        """A non-finite stream never recovers. Restart all, so that ranks need not communicate."""
        if run.skipped_updates != self._skipped_updates:
            self._skipped_updates, self._origin = run.skipped_updates, self._next_update
            self._pasts.clear()
            self._streams.clear()

    @hookimpl(tryfirst=True)
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any] | None:
        """A stream keeps the data that it began or switched with."""
        self._restart_after_a_skip(run)
        source = self._position(batch.update).prompt_update
        if source == batch.update or batch.update < self._origin:
            return None
        return _data_of(run, source, batch)

    @hookimpl(wrapper=True, specname="load_data")
    def keep_controls(
        self, run: Run, batch: Batch
    ) -> Generator[None, dict[str, Any], dict[str, Any]]:
        """A new prompt does not change the controls, which the frames so far have followed."""
        data, controls = (yield), Control.all_of(run)
        segment, prompt_update = self._position(batch.update)
        first_update = batch.update - segment
        if not controls or prompt_update == first_update or batch.update < self._origin:
            return data
        first = _data_of(run, first_update, batch)
        return data | {control.name: first[control.name] for control in controls}

    @hookimpl(tryfirst=True)
    def make_sample(self, run: Run, batch: Batch) -> Tensor:
        self._restart_after_a_skip(run)
        self._next_update = batch.update + 1
        position, sampler = self._position(batch.update), sampler_of(run).sampler
        if position.segment == 0:
            self._pasts[batch.indices] = Past(self.causal, keep=self.clip)
        past, condition = self._pasts[batch.indices], condition_of(batch, whole_stream=True)
        old = [self._old_frames(run, past)] if position.segment else []
        old_frames = batch.scratch["old_frames"] = self.overlap if old else 0
        channels, _, *sides = shape_of(batch)

        def noise(purpose: str) -> Tensor:
            return batch.normal(purpose, (channels, self.clip - old_frames, *sides))

        # The student's update is the step's last, so its stream is not kept.
        stream = self._streams.pop(batch.indices, None)
        if stream is None or position.prompt_update == batch.update:
            with run.region("recache"):
                stream = sampler.recached(past, condition, noise, sampler.full_schedule)
        if not batch.is_student:
            self._streams[batch.indices] = stream

        rollout = run.get(ROLLOUT)
        schedule, linked = rollout.schedule(batch), rollout.history_gradient and batch.is_student
        new = list(sampler.stream(condition, noise, str(schedule), stream, history_gradient=linked))
        for chunk in new:
            past.add(chunk)
        return torch.cat([*old, *new], dim=2)

    @torch.no_grad()
    def _old_frames(self, run: Run, past: Past) -> Tensor:
        """Return the overlap, re-encoding its first latent, which must stand for a single frame."""
        latest, codec = past.latest(), family_of(run).codec
        old = latest[:, :, -self.overlap :]
        if codec.stride[0] == 1 or is_dry(run):
            return old
        with run.region("encode_first_frame"):
            picture = codec.decode(latest[:, :, : self.clip - self.overlap + 1])[:, :, -1:]
            return torch.cat([codec.normalise(codec.encode(picture)), old[:, :, 1:]], dim=2)

    @hookimpl
    def after_step(self, run: Run) -> None:
        update = run.batches(run.step)[-1][0].update
        run.metrics["stream_frame"] = self._start_of(self._position(update).segment)
        self._restart_after_a_skip(run)

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        """Each rank saves its samples by index, so any layout can resume with nothing gathered."""
        state: dict[str, Any] = {"origin": self._origin}
        for indices, past in self._pasts.items():
            state["frames"] = past.frames
            rows = zip(indices, past.joined(), strict=True)
            state |= {f"latents.{index}": latents.clone() for index, latents in rows}
        return state

    @hookimpl
    def load_state_dict(self, run: Run, state: dict[str, Any]) -> None:
        self._origin, self._skipped_updates = state.get("origin", 0), run.skipped_updates
        for batch in run.batches(run.step + 1)[0]:
            frames = self._start_of(self._position(batch.update).segment)
            if not frames:
                return
            past = self._pasts[batch.indices] = Past(self.causal, keep=self.clip)
            try:
                if state["frames"] != frames:
                    raise ValueError("another length")
                past.restore(frames, torch.stack([state[f"latents.{n}"] for n in batch.indices]))
            except (KeyError, ValueError):
                raise UsageError(
                    "long_tuning's saved streams do not fit this batch, length or window. "
                    "To change those, start a new run --from this one"
                ) from None


def _data_of(run: Run, update: int, like: Batch) -> dict[str, Any]:
    steps_before, phase = divmod(update, run.settings.run.critic_updates + 1)
    return Batch(run, steps_before + 1, phase, like.indices).data
