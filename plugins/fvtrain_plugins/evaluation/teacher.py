"""The teacher's own videos, which a run's are compared with."""

from typing import Annotated

from pydantic import Field

from fvtrain import Options, Run, UsageError
from fvtrain_plugins.api import Denoiser, Sampler, family_of, spaced_timesteps
from fvtrain_plugins.api.flow import Shift


class TeacherOptions(Options):
    teacher_steps: Annotated[int, Field(gt=0, le=1000)] = 48
    """Euler steps for the teacher's videos."""
    teacher_shift: Shift = 5.0
    """Their shift."""
    teacher_guidance: float = 5.0
    """Their guidance."""


def teacher_options(run: Run, **given: float) -> TeacherOptions:
    """What is not given is the model's own choice, if its codec makes one."""
    usual = getattr(family_of(run).codec, "teacher_options", {})
    return TeacherOptions(**usual | given)


def teacher_sampler(run: Run, options: TeacherOptions) -> Sampler:
    steps = spaced_timesteps(options.teacher_steps, options.teacher_shift)
    teacher = Denoiser.find(run, "teacher")
    if teacher is None:
        raise UsageError("this recipe has no teacher")
    return Sampler(teacher, steps, "euler", options.teacher_guidance)
