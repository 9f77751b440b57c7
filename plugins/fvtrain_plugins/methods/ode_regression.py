"""Regression onto a teacher's ODE trajectories, from CausVid (Yin et al., arXiv 2412.07772).

From a causal teacher on clean history it is Causal Forcing's (Zhu et al., arXiv 2602.02214).
"""

from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Batch, Options, Run, hookimpl
from fvtrain_plugins.api import (
    DATA,
    SAMPLE,
    SAMPLER,
    Condition,
    Sampler,
    Step,
    causal_teacher_of,
    condition_of,
    flow,
    quantile_of,
    require_field,
    sampler_of,
    shape_of,
    teacher_forced,
    teacher_of,
)


class OdeRegression:
    """Teaches the student to jump from each of its timesteps to the trajectory's end.

    Trajectories come from the data where it has them, and else from the teacher at every step.
    """

    provides = (SAMPLE,)
    needs = (SAMPLER, DATA)
    reads: tuple[str, ...] = ("trajectory",)

    class Options(Options):
        substeps: Annotated[int, Field(gt=0, le=1000)] = 12
        """The teacher's Euler steps from one of the student's timesteps to the next."""
        guidance: flow.Guidance = 6.0
        """The teacher's w in uncond + w·(cond − uncond). Two experts may take [high, low noise]."""
        causal_teacher: bool = False
        """Follow a causal teacher, with both models on the clean history of the data's videos."""

    def __init__(self, options: Options) -> None:
        self.options = options
        if options.causal_teacher:
            self.reads = ("latents",)

    @hookimpl
    def configure(self, run: Run) -> None:
        self.teacher = None
        if self.options.causal_teacher:
            if not sampler_of(run).causal:
                key = ("plugins", "ode_regression", "causal_teacher")
                raise run.recipe.error(key, "needs plugins.sampler.chunk_frames")
            self.teacher = causal_teacher_of(run)
        elif "trajectory" not in run.get(DATA).fields:
            self.teacher = teacher_of(run)
        elif self.options.model_fields_set:
            run.note(
                "ode_regression: the data holds trajectories, so substeps and guidance do not apply"
            )

    @hookimpl
    def check(self, run: Run) -> None:
        if self.options.causal_teacher:
            require_field(run, "latents", "plugins.ode_regression.causal_teacher")
        if self.teacher:
            key = ("plugins", "ode_regression", "guidance")
            self.teacher.check_guidance(self.options.guidance, key)
        sampler_of(run).student.expect(quantile_of(sampler_of(run).timesteps))

    @hookimpl
    def setup(self, run: Run) -> None:
        if self.teacher is None:
            return
        self.teacher.load()
        shift, substeps = sampler_of(run).options.shift, self.options.substeps
        plain = [flow.shifted(timestep, 1 / shift) for timestep in sampler_of(run).timesteps]
        grid = [
            flow.shifted(upper + (lower - upper) * index / substeps, shift)
            for upper, lower in pairwise([*plain, 0.0])
            for index in range(substeps)
        ]
        self.solver = Sampler(self.teacher, grid, "euler", self.options.guidance)
        self.negative = sampler_of(run).negative if self.options.guidance != 1 else None

    @torch.no_grad()
    def trajectory(self, run: Run, batch: Batch) -> Tensor:
        """[B, steps + 1, C, F, H, W]: the state at each student timestep, then the end."""
        if self.teacher is None:
            stored: Tensor = batch.data["trajectory"]
            return stored
        states = []

        def keep(step: Step, x0: Tensor) -> None:
            if step.index % self.options.substeps == 0:
                states.append(step.noisy)

        end = self.solver.generate(
            self._condition(batch),
            lambda purpose: batch.normal(purpose, shape_of(batch)),
            self.solver.default_schedule,
            negative=self.negative,
            observe=keep,
        )
        return torch.stack([*states, end], dim=1)

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor:
        sampler, trajectory = sampler_of(run), self.trajectory(run, batch)
        frames = trajectory.shape[3]
        # On clean history no chunk sees another's noise, so they share one timestep.
        causal = None if self.options.causal_teacher else sampler.causal
        size = causal.chunk_frames if causal else frames
        steps = quantile_of(sampler.timesteps)
        drawn = sampler.student.draw_timesteps(batch, "timestep", steps, frames // size)
        noisy = torch.empty_like(trajectory[:, 0])
        for row, chunk_timesteps in enumerate(drawn):
            for chunk, timestep in enumerate(chunk_timesteps):
                own = slice(chunk * size, (chunk + 1) * size)
                noisy[row, :, own] = trajectory[row, sampler.timesteps.index(timestep), :, own]
        timesteps = flow.by_chunk(drawn, causal, like=noisy)
        expert = sampler.student.at(drawn[0][0])
        velocity = expert(noisy, timesteps, self._condition(batch), causal=sampler.causal)
        batch.scratch["trajectory_end"] = trajectory[:, -1]
        return flow.to_x0(noisy, velocity, timesteps)

    def _condition(self, batch: Batch) -> Condition:
        if self.options.causal_teacher:
            return teacher_forced(condition_of(batch), batch.data["latents"])
        return condition_of(batch)

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        made = condition_of(batch).without_given
        sample = made(batch.sample)
        return {"ode_loss": mse_loss(sample, made(batch.scratch["trajectory_end"]))}
