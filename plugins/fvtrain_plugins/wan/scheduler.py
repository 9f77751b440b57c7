"""Expresses a list of timesteps as a config of diffusers' flow-matching scheduler."""

import math
from collections.abc import Sequence
from typing import Any

import torch


def scheduler_config(
    timesteps: Sequence[float], shift: float, renoise: bool, boundary: float | None = None
) -> tuple[dict[str, Any], bool]:
    """Return a config, and whether its `len(timesteps)` steps visit exactly `timesteps`.

    That scheduler takes no list. It spaces its steps from 1 down to 0.001, shifted twice, and
    can stretch them to end at `shift_terminal`. Solving for the shift that then puts the second
    step in place gives every evenly spaced list, at any shift, and most lists of three.

    Each step must also fall on its own side of the experts' `boundary`.
    """
    from diffusers import FlowMatchEulerDiscreteScheduler

    plain = {
        "_class_name": FlowMatchEulerDiscreteScheduler.__name__,
        "shift": shift,
        "stochastic_sampling": renoise,
    }
    count, fitted = len(timesteps), dict(plain)
    if count > 1:
        fitted["shift_terminal"] = timesteps[-1] / 1000
    if count > 2:
        ratio = (1000 - timesteps[1]) / (1000 - timesteps[-1])
        bend = (1 - ratio * (count - 1)) / (1 - ratio)
        discriminant = (1 - bend) ** 2 - 4 * bend / 999
        if discriminant < 0:
            return plain, False
        fitted["shift"] = 2 / (1 - bend + math.sqrt(discriminant))
    wanted = torch.tensor(timesteps, dtype=torch.float64)
    # Rounding can put a step that lies on the boundary just beside it.
    for nudge in (0, 2e-6, -2e-6):
        if nudge and count > 1:
            fitted["shift_terminal"] = timesteps[-1] / 1000 + nudge
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(dict(fitted))
        scheduler.set_timesteps(count)
        visited = scheduler.timesteps.double()
        same_experts = boundary is None or torch.equal(visited >= boundary, wanted >= boundary)
        if same_experts and torch.allclose(visited, wanted, rtol=0, atol=0.01):
            return fitted, True
    return plain, False
