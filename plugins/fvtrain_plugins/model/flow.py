"""Rectified flow: x_t = (1 − σ)·x0 + σ·ε with σ = t/1000, and the velocity is ε − x0."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import torch
from pydantic import AfterValidator, Field, FiniteFloat
from torch import Tensor

from fvtrain_plugins.model.causal import Causal

MAX_TIMESTEP = 1000.0
Shift = Annotated[float, Field(ge=0.001, le=1000)]
# A distribution of timesteps, as its inverse CDF: the timestep below which a share of draws falls.
Quantile = Callable[[float], float]


def _one_if_equal(guidance: float | tuple[float, float]) -> float | tuple[float, float]:
    """Collapse a pair of equal scales, so that `guidance == 1` always means no guidance."""
    return guidance[0] if isinstance(guidance, tuple) and guidance[0] == guidance[1] else guidance


# One scale, or the high-noise expert's and then the low-noise expert's.
Guidance = Annotated[FiniteFloat | tuple[FiniteFloat, FiniteFloat], AfterValidator(_one_if_equal)]


def shifted(timestep: float, shift: float) -> float:
    """Move a timestep towards pure noise; 0 and 1000 stay where they are."""
    return shift * timestep / (1 + (shift - 1) * timestep / MAX_TIMESTEP)


def spaced_timesteps(steps: int | list[float], shift: float) -> list[float]:
    """Shift a list of timesteps, or that many evenly spaced ones from 1000 down."""
    if isinstance(steps, int):
        steps = [MAX_TIMESTEP * (steps - index) / steps for index in range(steps)]
    return [shifted(step, shift) for step in steps]


def quantile_of(timesteps: list[float]) -> Quantile:
    """The uniform distribution over a list."""
    rising = sorted(timesteps)
    return lambda share: rising[min(int(share * len(rising)), len(rising) - 1)]


def as_timesteps(values: Sequence[float] | Sequence[Sequence[float]], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).to(like.device, non_blocking=True)


def by_chunk(values: Sequence[Sequence[float]], causal: Causal | None, like: Tensor) -> Tensor:
    """Expand each sample's per-chunk timesteps to [B, F], or to [B] for a bidirectional model."""
    timesteps = as_timesteps(values, like)
    if causal is None:
        return timesteps[:, 0]
    return timesteps.repeat_interleave(causal.chunk_frames, 1)


def sigma(timesteps: Tensor | float) -> Tensor | float:
    """σ of one timestep, one per sample or one per frame, broadcastable to [B, C, F, H, W]."""
    if isinstance(timesteps, Tensor):
        timesteps = timesteps.reshape(len(timesteps), 1, -1, 1, 1)
    return timesteps / MAX_TIMESTEP


def add_noise(clean: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
    return torch.lerp(clean, noise, sigma(timesteps))


def to_x0(noisy: Tensor, velocity: Tensor, timesteps: Tensor | float) -> Tensor:
    return noisy - sigma(timesteps) * velocity


def euler_step(noisy: Tensor, x0: Tensor, timesteps: Tensor | float, to: Tensor | float) -> Tensor:
    return torch.lerp(x0, noisy, sigma(to) / sigma(timesteps))


def guided(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    return unconditional + scale * (conditional - unconditional)


class Noising(NamedTuple):
    """The noise and timesteps with which one micro-batch is scored."""

    noise: Tensor
    timesteps: Tensor
    routing_timestep: float  # one of the timesteps, which chooses the expert

    def applied(self, clean: Tensor) -> Tensor:
        return add_noise(clean, self.noise, self.timesteps)


class Scoring(NamedTuple):
    """What DMD's critic and teacher are shown of one micro-batch."""

    noising: Noising
    noisy: Tensor  # the critic's input
    target: Tensor  # the velocity that the critic is fitted to
    critic_timestep: float  # chooses the critic's expert
    teacher_noisy: Tensor
