"""Plugins for `predictor.sh`: designs that the product does not have, and a one-step rival."""

from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from fvtrain import Batch, Run, hookimpl
from fvtrain_plugins import api
from fvtrain_plugins.api import Step
from fvtrain_plugins.methods.predictor_v4.designs import Design, Finisher
from fvtrain_plugins.methods.predictor_v4.plugin import PredictorV4
from fvtrain_plugins.model import flow

NOISE_SHARE = PredictorV4.Options.model_fields["noise_share"].default


class Changes(Finisher):
    """Also compares the changes between frames."""

    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        return super().error(x0, target) + super().error(x0.diff(dim=2), target.diff(dim=2)) / 2


class NoPreviousFrame(Finisher):
    def shown(self, step: Step, x0: Tensor, noisy: Tensor) -> tuple[Tensor, ...]:
        return x0, torch.zeros_like(x0), noisy


class Idea(PredictorV4):
    class Options(PredictorV4.Options):
        idea: Literal["changes", "no_previous_frame"]

    options: Options

    @cached_property
    def design(self) -> Design:
        idea = Changes if self.options.idea == "changes" else NoPreviousFrame
        return idea(api.sampler_of(self.run).timesteps, self.options.noise_share)


class OneStep:
    """Teaches all of Full's first step what the Predictor learns, on the student's own rollouts."""

    needs = (api.SAMPLER, api.DATA)

    @hookimpl
    def configure(self, run: Run) -> None:
        self.frozen = api.teacher_of(run)

    @hookimpl
    def setup(self) -> None:
        self.frozen.load()

    @hookimpl
    def student_loss(self, run: Run, batch: Batch) -> dict[str, Tensor]:
        sampler, text = api.sampler_of(run).sampler, batch.data["text"]
        assert sampler.causal
        full, cache = self.frozen.experts[0], api.Cache(sampler.causal)
        loss, last, errors = Finisher(sampler.timesteps, NOISE_SHARE), sampler.timesteps[-1], []
        finished: list[Tensor] = []

        def fulls_x0(noisy: Tensor, timestep: float) -> Tensor:
            timesteps = flow.as_timesteps([timestep] * len(noisy), noisy)
            return flow.to_x0(noisy, full(noisy, timesteps, text, cache=cache), timestep)

        def compare(step: Step, x0: Tensor) -> None:
            with torch.no_grad():
                if finished:
                    at_zero = torch.zeros_like(step.timesteps)
                    full.forward(finished[-1], at_zero, text, cache=cache, keys_only=True)
                    cache.append(cache.take_features().layers)
                first = fulls_x0(step.noisy, 1000.0)
                target = fulls_x0(flow.add_noise(first, NOISE_SHARE * step.noisy, last), last)
            finished.append(x0.detach())
            errors.append(loss.error(x0, target))

        shape = api.shape_of(batch)
        sampler.generate(text, lambda purpose: batch.normal(purpose, shape), "F", observe=compare)
        return {"one_step_loss": torch.stack(errors).mean()}
