"""Plugins for `predictor.sh`: designs that the product does not have, and a one-step rival."""

from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, mse_loss

import fvtrain
from fvtrain import Batch, Run, hookimpl
from fvtrain_plugins import api
from fvtrain_plugins.api import Step
from fvtrain_plugins.methods.predictor_v4.designs import V4, Builder, Design, Network, Refiner
from fvtrain_plugins.methods.predictor_v4.plugin import PredictorV4
from fvtrain_plugins.model import flow


class Squared(Refiner):
    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        return mse_loss(x0, target)


class Anchored(Squared):
    """The v4 network, always shown F's x0 with F's own noise, and with the refiner's target."""

    sees_previous = True

    def builder(self, run: Run) -> Builder:
        return V4().builder(run)

    def predict(
        self, network: Network, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None
    ) -> Tensor:
        inputs = (*self.target_input(step), step.condition.text, x0, anchor, previous, step.cache)
        return x0 + network(*inputs)


class NoAnchor(Refiner):
    def predict(
        self, network: Network, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None
    ) -> Tensor:
        return super().predict(network, step, x0, torch.zeros_like(anchor), previous)


HIDDEN: dict[str, Tensor] = {}  # each role's latest output of its last block


class Hidden(Refiner):
    """Also regresses the last block's output onto Full's, as DisCa does."""

    def error(self, x0: Tensor, target: Tensor) -> Tensor:
        ours, fulls = (
            layer_norm(h, h.shape[-1:]) for h in (HIDDEN["predictor"], HIDDEN["student"])
        )
        return super().error(x0, target) + 0.3 * super().error(ours, fulls)


class Idea(PredictorV4):
    class Options(PredictorV4.Options):
        idea: Literal["squared", "anchored", "no_anchor", "hidden"]

    options: Options

    @cached_property
    def design(self) -> Design:
        ideas = {"squared": Squared, "anchored": Anchored, "no_anchor": NoAnchor, "hidden": Hidden}
        return ideas[self.options.idea](
            api.sampler_of(self.run).timesteps, self.options.noise_share
        )

    @hookimpl
    def on_start(self, run: Run) -> None:
        for name, role in run.roles.items():
            role.blocks[-1].register_forward_hook(
                lambda _, __, outputs, name=name: HIDDEN.update({name: outputs[0]})
            )


class OneStep:
    """Teaches all of Full's first step what the refiner learns, on the student's own rollouts."""

    needs = (api.SAMPLER, api.DATA)

    class Options(fvtrain.Options):
        cleans: Literal["full", "own"] = "full"
        """Whose first step the frozen Full's last step is given, to make the target."""

    def __init__(self, options: Options) -> None:
        self.options = options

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
        loss, last, errors = Refiner(sampler.timesteps, 0), sampler.timesteps[-1], []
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
                first = x0 if self.options.cleans == "own" else fulls_x0(step.noisy, 1000.0)
                target = fulls_x0(flow.add_noise(first, torch.zeros_like(first), last), last)
            finished.append(x0.detach())
            errors.append(loss.error(x0, target))

        shape = api.shape_of(batch)
        sampler.generate(text, lambda purpose: batch.normal(purpose, shape), "F", observe=compare)
        return {"one_step_loss": torch.stack(errors).mean()}
