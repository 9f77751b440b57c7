"""Distribution matching distillation (Yin et al., arXiv 2311.18828 and 2405.14867)."""

from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Batch, Options, Run, hookimpl
from fvtrain_plugins.api import (
    DATA,
    SAMPLE,
    SAMPLER,
    Condition,
    Expert,
    Price,
    Remedy,
    condition_of,
    critic_of,
    flow,
    memory_remedies,
    sampler_of,
    teacher_of,
)

Timestep = Annotated[float, Field(ge=0, le=1000)]


class Dmd:
    """Moves the student's samples from the critic's density towards the teacher's."""

    needs = (SAMPLE, SAMPLER, DATA)

    class Options(Options):
        guidance: float = 4.0
        """The teacher's w in uncond + w·(cond − uncond). Self-Forcing's 3 is 4 here."""
        shift: flow.Shift = 5.0
        """Shift of the timesteps at which samples are scored."""
        min_timestep: Timestep = 20.0
        """Lower clamp, after the shift."""
        max_timestep: Timestep = 980.0
        """Upper clamp, after the shift."""
        batch_guidance: bool = False
        """Run the teacher's two passes as one batch: fewer calls, twice the activations."""

        @model_validator(mode="after")
        def _ordered(self) -> Self:
            if self.min_timestep > self.max_timestep:
                raise ValueError("min_timestep must not be above max_timestep")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def configure(self, run: Run) -> None:
        self.run = run
        self.critic, self.teacher = critic_of(run), teacher_of(run)

    @hookimpl
    def check(self) -> None:
        self.critic.expect(self.score_timestep)
        if self.options.guidance == 1:
            self.run.note_unused(("plugins", "dmd", "batch_guidance"), "guidance is 1")

    @hookimpl
    def setup(self, run: Run) -> None:
        self.critic.load()
        self.teacher.load()
        self.negative = sampler_of(run).negative if self.options.guidance != 1 else None

    def score_timestep(self, share: float) -> float:
        timestep = flow.shifted(min(int(share * 1000), 999), self.options.shift)
        return min(max(timestep, self.options.min_timestep), self.options.max_timestep)

    @hookimpl
    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        noisy, noise, timesteps, side = self._noised(batch)
        condition = condition_of(batch)
        velocity = condition.without_given(self.critic.at(side)(noisy, timesteps, condition))
        return {"critic_loss": mse_loss(velocity, condition.without_given(noise - batch.sample))}

    @hookimpl
    def student_loss(self, run: Run, batch: Batch) -> dict[str, Tensor]:
        sample, condition = batch.sample, condition_of(batch)
        with torch.no_grad():
            noisy, _, timesteps, side = self._noised(batch)
            with run.region("critic_score"):
                velocity = self.critic.at(side)(noisy, timesteps, condition)
            fake = flow.to_x0(noisy, velocity, timesteps)
            with run.region("teacher_score"):
                velocity = self._guided(self.teacher.at(side), noisy, timesteps, condition)
            real = flow.to_x0(noisy, velocity, timesteps)
        sample, fake, real = (condition.without_given(each) for each in (sample, fake, real))
        with torch.no_grad():
            direction = (fake - real) / (sample - real).abs().mean((1, 2, 3, 4), keepdim=True)
        batch.metrics["dmd_gradient_norm"] = direction.abs().mean()
        batch.metrics["dmd_score_timestep"] = timesteps.mean()
        # The paper's ½(x − stopgrad(x − g))², in an order that does not round g against x.
        return {"dmd_loss": (sample - sample.detach() + direction).square().mean() / 2}

    @memory_remedies.impl
    def remedies(self) -> list[Remedy] | None:
        if not self.options.batch_guidance:
            return None
        return [Remedy(Price.MORE_CALLS, {"batch_guidance": False})]

    def _noised(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, float]:
        """The noised sample, its noise and timesteps, and one of them to choose experts by."""
        routed = self.critic if self.critic.boundary is not None else self.teacher
        drawn = [row[0] for row in routed.draw_timesteps(batch, "score", self.score_timestep)]
        sample = batch.sample.detach()
        noise = batch.normal("score_noise", sample.shape[1:])
        timesteps = flow.as_timesteps(drawn, sample)
        return flow.add_noise(sample, noise, timesteps), noise, timesteps, drawn[0]

    def _guided(
        self, teacher: Expert, noisy: Tensor, timesteps: Tensor, condition: Condition
    ) -> Tensor:
        if self.negative is None:
            return teacher(noisy, timesteps, condition)
        scale, together = self.options.guidance, self.options.batch_guidance
        return teacher.guided(noisy, timesteps, condition, self.negative, scale, together=together)
