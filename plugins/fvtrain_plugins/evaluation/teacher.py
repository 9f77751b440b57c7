"""The teacher's own videos, which a run's are compared with."""

from typing import Annotated

from pydantic import Field

from fvtrain import Options, Run, UsageError
from fvtrain_plugins.api import Denoiser, Sampler, family_of, image_fields, spaced_timesteps
from fvtrain_plugins.model.flow import Guidance, Shift


class TeacherOptions(Options):
    teacher_steps: Annotated[int, Field(gt=0, le=1000)] = 48
    """Euler steps for the teacher's videos."""
    teacher_shift: Shift = 5.0
    """Their shift."""
    teacher_guidance: Guidance = 5.0
    """Their guidance, or [high, low noise] for two experts."""


class GivenTeacherOptions(Options):
    """`TeacherOptions` in a recipe, where the model decides what is unset."""

    teacher_steps: Annotated[int, Field(gt=0, le=1000)] | None = None
    """Euler steps for the teacher's videos. Unset: 48, or 16 on nano."""
    teacher_shift: Shift | None = None
    """Their shift. Unset: 5, or 3 on nano."""
    teacher_guidance: Guidance | None = None
    """Their guidance. Unset: 5; for two experts [4, 3], or 3.5 from images; 1 on nano."""

    def for_teacher(self, run: Run) -> TeacherOptions:
        given = self.model_dump(include={*TeacherOptions.model_fields}, exclude_none=True)
        return teacher_options(run, **given)


def teacher_options(run: Run, **given: object) -> TeacherOptions:
    """What is not given is the model's own choice, if its codec makes one."""
    usual = getattr(family_of(run).codec, "teacher_options", {})
    teacher = Denoiser.find(run, "teacher")
    if teacher and teacher.boundary is not None:  # as Wan2.2's I2V and T2V are published
        usual = {"teacher_guidance": 3.5 if image_fields(run) else (4.0, 3.0)} | usual
    return TeacherOptions(**usual | given)


def teacher_sampler(run: Run, options: TeacherOptions) -> Sampler:
    steps = spaced_timesteps(options.teacher_steps, options.teacher_shift)
    teacher = Denoiser.find(run, "teacher")
    if teacher is None:
        raise UsageError("this recipe has no teacher")
    return Sampler(teacher, steps, "euler", options.teacher_guidance)
