"""Stage 1's loss: the Predictor's x0 against Full's."""

import torch
from torch import Tensor

from fvtrain_plugins.api import Denoiser, Step, flow, sampler_of
from fvtrain_plugins.methods.predictor_v4.designs import Design


class Regression:
    """Gathers the errors of one rollout's P steps."""

    def __init__(self, design: Design, full: Denoiser) -> None:
        self.design, self.full = design, full
        self.errors: list[Tensor] = []
        self.weights: list[float] = []
        self._cached: tuple[object, Tensor] | None = None  # a `Step.last_full`, and its target

    def compare(self, step: Step, x0: Tensor) -> None:
        if step.condition.given_frames < x0.shape[2]:
            generated = step.condition.without_given
            self.errors.append(self.design.error(generated(x0), generated(self._target(step))))
            self.weights.append(self.design.weight(step))

    def loss(self) -> Tensor:
        weighted = [error * weight for error, weight in zip(self.errors, self.weights, strict=True)]
        return torch.stack(weighted).sum() / sum(self.weights)

    @torch.no_grad()
    def _target(self, step: Step) -> Tensor:
        if self.design.has_one_target and self._cached and self._cached[0] is step.last_full:
            return self._cached[1]
        noisy, timesteps = self.design.target_input(step)
        timestep = sampler_of(self.full.run).timesteps[step.index]
        expert = self.full.at(self.design.target_timestep(timestep))
        velocity = expert(noisy, timesteps, step.condition, cache=step.caches[expert])
        self._cached = step.last_full, flow.to_x0(noisy, velocity, timesteps)
        return self._cached[1]
