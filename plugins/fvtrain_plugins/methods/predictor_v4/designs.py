"""What a Predictor is shown, and what it learns to make of that. Both designs are this project's.

Predicting a step from an earlier one's features is DisCa's idea (arXiv 2602.05449), and running
Full's last blocks and head again is TMD's (arXiv 2601.09881).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Run
from fvtrain_plugins.api import (
    LoadedModel,
    MakesPredictor,
    MakesRefiner,
    PredictorParts,
    Step,
    family_of,
    flow,
    unsupported,
)

Network = Callable[..., Tensor]
Question = tuple[Tensor, Tensor]  # noisy latents and their timesteps

ROUNDING = 0.03  # a sample's root-mean-square error, below which the refiner's loss is a square
EARLY_WEIGHT = 0.3  # of the refiner's loss at a step before the last


class V4:
    """Takes each step as Full would: from fresh noise, at that step's own timestep."""

    sees_previous, has_one_target = True, False

    def family(self, run: Run) -> MakesPredictor:
        family = family_of(run)
        if not isinstance(family, MakesPredictor):
            raise unsupported(run, MakesPredictor, "plugins.predictor_v4")
        return family

    def parts(self, run: Run, full: LoadedModel, source_blocks: Sequence[int]) -> PredictorParts:
        return self.family(run).predictor(full.blueprint, full.merged(), source_blocks)

    def predict(
        self, network: Network, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None
    ) -> Tensor:
        noisy, timesteps = step.condition.as_shown(step.noisy, step.timesteps)
        inputs = (noisy, timesteps, step.text, x0, anchor, previous, step.cache)
        return x0 + network(*inputs, **step.extras).float()

    def asked_at(self, timestep: float) -> float:
        """The timestep of the question, for a step at `timestep`."""
        return timestep

    def question(self, step: Step) -> Question:
        """Full's x0 for this is the target."""
        return step.noisy, step.timesteps

    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        return mse_loss(x0, target)

    def weight(self, step: Step) -> float:
        return 1.0


@dataclass(frozen=True)
class Refiner:
    """Every P has another try at Full's last step. With no fresh noise, F decides the target."""

    timesteps: Sequence[float]
    noise_share: float

    sees_previous, has_one_target = False, True

    def family(self, run: Run) -> MakesRefiner:
        family = family_of(run)
        if not isinstance(family, MakesRefiner):
            raise unsupported(run, MakesRefiner, "plugins.predictor_v4.design = 'refiner'")
        return family

    def parts(self, run: Run, full: LoadedModel, source_blocks: Sequence[int]) -> PredictorParts:
        return self.family(run).refiner(full.blueprint, full.merged(), source_blocks)

    def predict(
        self, network: Network, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None
    ) -> Tensor:
        noisy, timesteps = step.condition.as_shown(*self._at_last_step(step, x0))
        velocity = network(noisy, timesteps, step.text, anchor, step.cache, **step.extras)
        return flow.to_x0(noisy, velocity.float(), timesteps)

    def asked_at(self, timestep: float) -> float:
        return self.timesteps[-1]

    def question(self, step: Step) -> Question:
        assert step.last_full is not None
        return self._at_last_step(step, step.last_full.x0)

    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        """Pseudo-Huber by sample. Where Full could go two ways, a square would blend them."""
        squares = (x0 - target).square().flatten(1).mean(1)
        return (squares + ROUNDING**2).sqrt().mean() - ROUNDING

    def weight(self, step: Step) -> float:
        return 1.0 if step.index == len(self.timesteps) - 1 else EARLY_WEIGHT

    def _at_last_step(self, step: Step, x0: Tensor) -> Question:
        assert step.last_full is not None
        noise, last = self.noise_share * step.last_full.noise, self.timesteps[-1]
        return flow.add_noise(x0, noise, last), torch.full_like(step.timesteps, last)


Design = V4 | Refiner
