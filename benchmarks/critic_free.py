"""The baseline of SMD (arXiv 2610.18472), which has no Pivot, as a plugin for `economy.py`."""

import torch
from torch import Tensor

from fvtrain import Batch, Run, hookimpl
from fvtrain_plugins import api
from fvtrain_plugins.api import flow


class Smd:
    """Fits one Euler step of each rollout to the causal teacher, at a random point on that step."""

    @hookimpl
    def configure(self, run: Run) -> None:
        self.sampler, self.teacher = api.sampler_of(run).sampler, api.causal_teacher_of(run)

    @hookimpl
    def setup(self) -> None:
        self.teacher.load()

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        sampler, grid = self.sampler, [*self.sampler.timesteps, 0.0]
        inputs: list[list[Tensor]] = [[] for _ in sampler.timesteps]
        with torch.no_grad():
            history = sampler.generate(
                api.condition_of(batch),
                lambda purpose: batch.normal(purpose, api.shape_of(batch)),
                sampler.full_schedule,
                observe=lambda step, _: inputs[step.index].append(step.noisy),
            )
        steps = [int(share * len(inputs)) for share in batch.uniform("step")]
        noisy = torch.stack([torch.cat(inputs[step], 2)[row] for row, step in enumerate(steps)])
        now, then = (flow.as_timesteps([grid[step + n] for step in steps], noisy) for n in (0, 1))
        between = torch.lerp(now, then, flow.as_timesteps(batch.uniform("between"), noisy))
        condition = api.teacher_forced(api.condition_of(batch), history)
        velocity = sampler.denoiser.at(grid[0])(noisy, now, condition, causal=sampler.causal)
        with torch.no_grad():
            point = noisy - flow.sigma(now - between) * velocity
            target = self.teacher.at(grid[0])(point, between, condition)
        errors = (velocity - target).square().mean((1, 2, 3, 4))
        return {"smd_loss": (errors + 1e-6).sqrt().mean()}
