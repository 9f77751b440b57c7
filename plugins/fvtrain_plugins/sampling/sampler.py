"""The sampling loop of training, validation, `sample` and `eval`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.models import flow
from fvtrain_plugins.models.causal import Cache, Causal, Features, KeyValue
from fvtrain_plugins.models.denoiser import Denoiser, Expert


@dataclass
class Step:
    """The input of one denoising step of one chunk."""

    index: int
    noisy: Tensor
    timesteps: Tensor
    text: Tensor
    cache: Cache | None


class Predictor(Protocol):
    def __call__(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        """A new x0 from the last one, the latest F's hidden states and the previous chunk's."""


@dataclass(frozen=True)
class Sampler:
    """A schedule has a letter per step: F runs the denoiser and P the predictor.

    One that is shorter than `timesteps` stops early, with that step's x0.
    """

    denoiser: Denoiser
    timesteps: Sequence[float]
    solver: Literal["renoise", "euler"] = "renoise"
    guidance: float = 1.0
    causal: Causal | None = None
    context_noise: float = 0.0
    predictor: Predictor | None = None

    @property
    def default_schedule(self) -> str:
        return "F" + ("P" if self.predictor else "F") * (len(self.timesteps) - 1)

    def check_schedule(self, schedule: str) -> None:
        if (
            not schedule.startswith("F")
            or schedule.strip("FP")
            or len(schedule) > len(self.timesteps)
        ):
            raise UsageError(
                f"the schedule '{schedule}' must be F, then F or P, "
                f"for at most the model's {len(self.timesteps)} steps"
            )
        if "P" in schedule and self.predictor is None:
            raise UsageError(
                f"the schedule '{schedule}' needs a Predictor, and this model has none"
            )

    def generate(
        self,
        text: Tensor,
        noise: Callable[[str], Tensor],
        schedule: str,
        *,
        negative: Tensor | None = None,
        rows: Sequence[int] | None = None,
        history_gradient: bool = False,
        observe: Callable[[Step, Tensor], None] | None = None,
    ) -> Tensor:
        """Latents [B, C, F, H, W]. `noise(purpose)` draws a whole clip's noise.

        Where gradient is enabled, it covers the last F and the P steps after it. Only the first
        `rows[i]` samples take step i: that batches unguided rollouts with different exits.
        """
        if self.guidance != 1:
            assert negative is not None
            text = torch.cat([text, negative.expand_as(text)])
        draws = len(schedule) if self.solver == "renoise" else 1
        noises = [noise(f"noise.{index}") for index in range(draws)]
        if self.causal is None:
            return self._denoise(text, noises, schedule, rows, {}, None, observe)[0]

        steps = zip(schedule, self.timesteps, strict=False)
        caches = {self.denoiser.at(t): Cache(self.causal) for letter, t in steps if letter == "F"}
        context_noise = noise("noise.context") if self.context_noise else None
        size, frames = self.causal.chunk_frames, noises[0].shape[2]
        chunks, previous = [], None
        for start in range(0, frames, size):
            own = [draw[:, :, start : start + size] for draw in noises]
            x0, features = self._denoise(text, own, schedule, rows, caches, previous, observe)
            chunks.append(x0)
            if start + size == frames:
                break  # nothing would read the last chunk's context pass
            context = x0.detach()
            if context_noise is not None:
                context = flow.add_noise(
                    context, context_noise[:, :, start : start + size], self.context_noise
                )
            last = self.denoiser.at(self.timesteps[schedule.rindex("F")])
            for expert, cache in caches.items():
                seen = self._context_pass(expert, cache, context, text, "P" in schedule)
                linked = features if history_gradient and expert is last else None
                cache.append(_with_gradient_of(seen.layers, linked))
                previous = seen.hidden
        return torch.cat(chunks, dim=2)

    def _denoise(
        self,
        text: Tensor,
        noises: list[Tensor],
        schedule: str,
        rows: Sequence[int] | None,
        caches: dict[Expert, Cache],
        previous: Tensor | None,
        observe: Callable[[Step, Tensor], None] | None,
    ) -> tuple[Tensor, Features | None]:
        learning, last_full = torch.is_grad_enabled(), schedule.rindex("F")
        noisy, features = noises[0], None
        exited: list[Tensor] = []
        for index, (letter, timestep) in enumerate(zip(schedule, self.timesteps, strict=False)):
            expert = self.denoiser.at(timestep)
            timesteps = torch.full((len(text),), timestep, device=text.device)
            step = Step(index, noisy, timesteps, text, caches.get(expert))
            if letter == "F":
                with torch.set_grad_enabled(
                    learning and index == last_full and expert.role.trainable
                ):
                    velocity = expert(self._per_text(noisy), timesteps, text, cache=step.cache)
                    if self.guidance != 1:
                        conditional, unconditional = velocity.chunk(2)
                        velocity = flow.guided(conditional, unconditional, self.guidance)
                    x0 = flow.to_x0(noisy, velocity, timestep)
                features = step.cache.take_features() if step.cache else None
            else:
                assert self.predictor is not None and features is not None
                with torch.set_grad_enabled(learning and index > last_full):
                    x0 = self.predictor(step, x0, features.hidden[: len(x0)], previous)
            if observe:
                observe(step, x0)
            if index + 1 < len(schedule):
                following = self.timesteps[index + 1]
                if rows and (left := rows[index + 1]) < len(x0):
                    exited.insert(0, x0[left:])
                    x0, noisy, text, *noises = (x[:left] for x in (x0, noisy, text, *noises))
                    previous = None if previous is None else previous[:left]
                if self.solver == "euler":
                    noisy = torch.lerp(x0.detach(), noisy, following / timestep)
                else:
                    noisy = flow.add_noise(x0.detach(), noises[index + 1], following)
        return torch.cat([x0, *exited]) if exited else x0, features

    @torch.no_grad()
    def _context_pass(
        self, expert: Expert, cache: Cache, context: Tensor, text: Tensor, whole: bool
    ) -> Features:
        timesteps = torch.full((len(text),), float(self.context_noise), device=text.device)
        expert.forward(self._per_text(context), timesteps, text, cache=cache, keys_only=not whole)
        return cache.take_features()

    def _per_text(self, latents: Tensor) -> Tensor:
        return latents if self.guidance == 1 else torch.cat([latents, latents])


def _with_gradient_of(layers: list[KeyValue], exit_call: Features | None) -> list[KeyValue]:
    """The context pass's values, with the gradient of the exit call's keys and values."""
    if exit_call is None:
        return layers
    return [
        (key + (live_key - live_key.detach()), value + (live_value - live_value.detach()))
        for (key, value), (live_key, live_value) in zip(layers, exit_call.layers, strict=True)
    ]
