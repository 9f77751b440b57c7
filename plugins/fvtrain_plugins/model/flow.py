"""Rectified flow: x_t = (1 − σ)·x0 + σ·ε with σ = t/1000, and the velocity is ε − x0."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import AfterValidator, Field, FiniteFloat
from torch import Tensor

from fvtrain_plugins.model.causal import Causal

MAX_TIMESTEP = 1000.0
Shift = Annotated[float, Field(ge=0.001, le=1000)]


def _one_if_equal(guidance: float | tuple[float, float]) -> float | tuple[float, float]:
    """So that `guidance == 1` always tells that there is none."""
    return guidance[0] if isinstance(guidance, tuple) and guidance[0] == guidance[1] else guidance


# One scale, or the high-noise expert's and then the low-noise expert's.
Guidance = Annotated[FiniteFloat | tuple[FiniteFloat, FiniteFloat], AfterValidator(_one_if_equal)]


def shifted(timestep: float, shift: float) -> float:
    """Move a timestep towards pure noise; 0 and 1000 stay where they are."""
    return shift * timestep / (1 + (shift - 1) * timestep / MAX_TIMESTEP)


def as_timesteps(values: Sequence[float] | Sequence[Sequence[float]], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).to(like.device, non_blocking=True)


def by_chunk(values: Sequence[Sequence[float]], causal: Causal | None, like: Tensor) -> Tensor:
    """From a timestep for each chunk of each sample: [B, F] for a causal model, and else [B]."""
    timesteps = as_timesteps(values, like)
    if causal is None:
        return timesteps[:, 0]
    return timesteps.repeat_interleave(causal.chunk_frames, 1)


def sigma(timesteps: Tensor | float) -> Tensor | float:
    """σ of one timestep, one per sample or one per frame, shaped to meet [B, C, F, H, W]."""
    if isinstance(timesteps, Tensor):
        timesteps = timesteps.reshape(len(timesteps), 1, -1, 1, 1)
    return timesteps / MAX_TIMESTEP


def add_noise(clean: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
    return torch.lerp(clean, noise, sigma(timesteps))


def to_x0(noisy: Tensor, velocity: Tensor, timesteps: Tensor | float) -> Tensor:
    return noisy - sigma(timesteps) * velocity


def guided(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    return unconditional + scale * (conditional - unconditional)
