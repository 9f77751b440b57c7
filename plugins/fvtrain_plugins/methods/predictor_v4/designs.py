"""The Predictor's designs, each with its inputs, target and loss. All are this project's.

Predicting a step from an earlier one's features is DisCa's idea (arXiv 2602.05449), and running
Full's last blocks and head again is TMD's (arXiv 2601.09881).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Blueprint, Run
from fvtrain_plugins.api import (
    PREDICTOR,
    MakesFinisher,
    MakesPredictor,
    MakesRefiner,
    PredictorParts,
    Step,
    family_with,
    flow,
)

Network = Callable[..., Tensor]
# The family's function that builds a Predictor from a spare Full, its weights and block numbers.
Builder = Callable[[Blueprint, Mapping[str, Tensor], Sequence[int]], PredictorParts]

HUBER_DELTA = 0.03  # a sample's root-mean-square error, below which the refiner's loss is a square
EARLY_WEIGHT = 0.3  # of the refiner's loss at a step before the last


class V4:
    """Takes each step as Full would: from fresh noise, at that step's own timestep."""

    sees_previous, has_one_target = True, False

    def builder(self, run: Run) -> Builder:
        return family_with(run, MakesPredictor, ".".join(run.key_of(PREDICTOR))).predictor

    def predict(
        self, network: Network, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None
    ) -> Tensor:
        noisy, timesteps = step.condition.as_shown(step.noisy, step.timesteps)
        inputs = (noisy, timesteps, step.condition.text, x0, anchor, previous, step.cache)
        return x0 + network(*inputs, **step.condition.extras).float()

    def target_timestep(self, timestep: float) -> float:
        """Return the timestep at which Full makes the target for a step at `timestep`."""
        return timestep

    def target_input(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the noisy latents and timesteps for which Full's x0 is the target."""
        return step.noisy, step.timesteps

    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        return mse_loss(x0, target)

    def weight(self, step: Step) -> float:
        return 1.0


@dataclass(frozen=True)
class Refiner:
    """Every P approximates Full's last step. With no fresh noise, all share one target."""

    timesteps: Sequence[float]
    noise_share: float

    sees_previous, has_one_target = False, True

    def builder(self, run: Run) -> Builder:
        needed_by = ".".join(run.key_of(PREDICTOR, "design")) + " = 'refiner'"
        return family_with(run, MakesRefiner, needed_by).refiner

    def predict(
        self, network: Network, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None
    ) -> Tensor:
        condition = step.condition
        noisy, timesteps = condition.as_shown(*self._at_last_step(step, x0))
        inputs = (noisy, timesteps, condition.text, anchor, step.cache)
        velocity = network(*inputs, *self.shown(step, x0, noisy), **condition.extras)
        return flow.to_x0(noisy, velocity.float(), timesteps)

    def shown(self, step: Step, x0: Tensor, noisy: Tensor) -> tuple[Tensor, ...]:
        """Return the latents that the fusion sees beside the anchor."""
        return ()

    def target_timestep(self, timestep: float) -> float:
        return self.timesteps[-1]

    def target_input(self, step: Step) -> tuple[Tensor, Tensor]:
        assert step.last_full is not None
        return self._at_last_step(step, step.last_full.x0)

    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        """Pseudo-Huber per sample. Where Full has two likely results, MSE would average them."""
        squares = (x0 - target).square().flatten(1).mean(1)
        return (squares + HUBER_DELTA**2).sqrt().mean() - HUBER_DELTA

    def weight(self, step: Step) -> float:
        return 1.0 if step.index == len(self.timesteps) - 1 else EARLY_WEIGHT

    def _at_last_step(self, step: Step, x0: Tensor) -> tuple[Tensor, Tensor]:
        assert step.last_full is not None
        noise, last = self.noise_share * step.last_full.noise, self.timesteps[-1]
        return flow.add_noise(x0, noise, last), torch.full_like(step.timesteps, last)


class Finisher(Refiner):
    """A refiner that also sees x0 without noise, and where the previous chunk ended."""

    def builder(self, run: Run) -> Builder:
        needed_by = ".".join(run.key_of(PREDICTOR, "design")) + " = 'finisher'"
        return family_with(run, MakesFinisher, needed_by).finisher

    def shown(self, step: Step, x0: Tensor, noisy: Tensor) -> tuple[Tensor, ...]:
        before = torch.zeros_like(x0) if step.last_frame is None else step.last_frame
        return x0, before.expand_as(x0), noisy


Design = V4 | Refiner
Name = Literal["finisher", "refiner", "v4"]
