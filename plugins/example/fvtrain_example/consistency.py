"""Consistency distillation (Song et al., arXiv 2303.01469), for rectified flow."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

import fvtrain
from fvtrain import Batch, Run, UsageError, hookimpl
from fvtrain_plugins import api
from fvtrain_plugins.api import flow


class Consistency:
    """Trains the student's x0 at a timestep to match its EMA's x0, one teacher step later."""

    needs = (api.SAMPLER, api.EMA, api.DATA)
    reads = ("latents",)

    class Options(fvtrain.Options):
        steps: int = Field(48, gt=0, le=1000)
        """The teacher's steps from noise to a video."""
        shift: flow.Shift = 5.0
        """Moves the teacher's timesteps towards noise."""
        guidance: float = 3.0
        """The teacher's w in uncond + w·(cond − uncond)."""

    def __init__(self, options: Options) -> None:
        self.guidance = options.guidance
        self.grid = [*api.flow.spaced_timesteps(options.steps, options.shift), 0.0]

    @hookimpl
    def configure(self, run: Run) -> None:
        self.student, self.teacher = api.sampler_of(run).student, api.teacher_of(run)
        self.average = run.get(api.EMA).model_of(self.student)

    @hookimpl
    def check(self, run: Run) -> None:
        api.require_field(run, "latents", "consistency distillation")
        if api.sampler_of(run).causal:
            raise UsageError("this consistency loss is for a bidirectional student")

    @hookimpl
    def setup(self, run: Run) -> None:
        self.teacher.load()
        self.negative = api.sampler_of(run).negative

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        clean, condition = batch.data["latents"], api.condition_of(batch)
        index = batch.shared.at("consistency").integer(len(self.grid) - 1)
        now, later = self.grid[index], self.grid[index + 1]
        noisy = flow.add_noise(clean, batch.normal("consistency", clean.shape[1:]), now)
        with torch.no_grad():
            timesteps = flow.as_timesteps([now] * len(batch), noisy)
            teacher = self.teacher.at(now)
            velocity = teacher.guided(noisy, timesteps, condition, self.negative, self.guidance)
            stepped = noisy - flow.sigma(now - later) * velocity
            target = x0_of(self.average, stepped, later, condition)
        return {"consistency_loss": mse_loss(x0_of(self.student, noisy, now, condition), target)}


def x0_of(model: api.Denoiser, noisy: Tensor, timestep: float, condition: api.Condition) -> Tensor:
    timesteps = flow.as_timesteps([timestep] * len(noisy), noisy)
    return flow.to_x0(noisy, model.at(timestep)(noisy, timesteps, condition), timestep)
