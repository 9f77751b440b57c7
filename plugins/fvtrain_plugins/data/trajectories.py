"""Picks the student's timesteps out of one of FastVideo's stored ODE trajectories."""

import torch
from torch import Tensor


def states_at(stored: Tensor, labels: list[float], timesteps: list[float]) -> Tensor:
    """The state at each of `timesteps`, then the end.

    Entry i of `stored` is the state after step i, labelled with the timestep before that step,
    so the state at label i is entry i − 1. The starting noise is not stored at all: it is
    extrapolated back from the first two entries, across one of the teacher's small steps.
    """
    if len(labels) != len(stored) or len(labels) < 3:
        raise ValueError(f"a trajectory has {len(stored)} states and {len(labels)} timesteps")
    states = []
    for timestep in timesteps:
        index = min(range(len(labels)), key=lambda i: abs(labels[i] - timestep))
        if abs(labels[index] - timestep) >= 1:  # labels may be cut to whole numbers
            raise ValueError(
                f"the trajectory misses the student's timestep {timestep:g} (its nearest is "
                f"{labels[index]:g}); match plugins.sampler.steps and shift to it"
            )
        if index:
            states.append(stored[index - 1])
        else:
            back = (labels[0] - labels[1]) / (labels[1] - labels[2])
            states.append(stored[0] + back * (stored[0] - stored[1]))
    return torch.stack([*states, stored[-1]])
