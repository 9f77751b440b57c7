"""The first-step anchor, from DP-DMD, as LightX2V trains it."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Batch, Options, Run, hookimpl
from fvtrain_plugins.api import (
    DMD,
    ROLLOUT,
    STREAMS,
    condition_of,
    flow,
    new_frames,
    sampler_of,
    shape_of,
)


class FirstStepAnchor:
    """Trains the first step to follow the teacher, so that each noise keeps a layout of its own."""

    needs = (DMD, ROLLOUT)

    class Options(Options):
        weight: PositiveFloat = 0.05
        """The weight of the anchor's loss, which is added to the DMD loss."""
        teacher_steps: Annotated[int, Field(gt=0, le=1000)] = 30
        """The teacher's even steps from noise to a video."""
        taken: PositiveInt = 5
        """How many of them it takes. Each is a guided pass."""
        shift: flow.Shift = 5.0
        """The shift of those steps."""

        @model_validator(mode="after")
        def _fewer(self) -> Self:
            if self.taken >= self.teacher_steps:
                raise ValueError("taken must be below teacher_steps")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options
        self.path = flow.spaced_timesteps(options.teacher_steps, options.shift)[: options.taken + 1]

    @hookimpl
    def configure(self, run: Run) -> None:
        self.sampler = sampler_of(run).sampler
        run.get(ROLLOUT).limit_exits("student", range(1, len(self.sampler.timesteps)))

    @hookimpl(trylast=True)  # after the rollout
    def check(self, run: Run) -> None:
        table, rollout = run.key_of(self), run.get(ROLLOUT)
        if run.find(STREAMS):
            raise run.recipe.error(table, f"cannot go with {'.'.join(run.key_of(STREAMS))}")
        steps = {rollout.schedules[index].steps[-1] for index in rollout.student_exits}
        if not any(map(self._trains_first_expert, steps)):
            problem = "needs the network of the first step to learn at a later step too"
            raise run.recipe.error(table, problem)

    def _trains_first_expert(self, step: int) -> bool:
        student, timesteps = self.sampler.denoiser, self.sampler.timesteps
        first = student.at(timesteps[0])
        return first.role.trainable and student.at(timesteps[step]) is first

    @hookimpl
    def student_loss(self, run: Run, batch: Batch) -> dict[str, Tensor] | None:
        if not self._trains_first_expert(run.get(ROLLOUT).exit_step(batch)):
            return None

        def noise(purpose: str) -> Tensor:
            return batch.normal(purpose, shape_of(batch))

        reached = start = noise("noise.0")
        with run.region("teacher_path"):
            for now, then in pairwise(self.path):
                timesteps = flow.as_timesteps([now] * len(batch), start)
                velocity = run.get(DMD).teacher_velocity(batch, reached, timesteps, now)
                reached = reached - flow.sigma(now - then) * velocity
        target = (start - reached) / (1 - flow.sigma(self.path[-1]))
        first = start - self.sampler.generate(condition_of(batch), noise, "F")
        error = mse_loss(new_frames(batch, first), new_frames(batch, target))
        return {"anchor_loss": self.options.weight * error}
