"""Samples the teacher, whose videos are the reference for a run's."""

from typing import Annotated

from pydantic import Field

from fvtrain import Options, Run, UsageError
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.flow import Guidance, Shift, spaced_timesteps
from fvtrain_plugins.model.sampler import Sampler
from fvtrain_plugins.protocols.family import family_of
from fvtrain_plugins.protocols.images import image_fields


class TeacherOptions(Options):
    """`TeacherKeys` with every value decided."""

    teacher_steps: Annotated[int, Field(gt=0, le=1000)] = 48
    teacher_shift: Shift = 5.0
    teacher_guidance: Guidance = 5.0


class TeacherKeys(Options):
    """A plugin's keys for sampling the teacher. The model decides those that are unset."""

    teacher_steps: Annotated[int, Field(gt=0, le=1000)] | None = None
    """Euler steps for the teacher's videos. Unset: 48, or 16 on nano."""
    teacher_shift: Shift | None = None
    """The timestep shift for the teacher's videos. Unset: 5, or 3 on nano."""
    teacher_guidance: Guidance | None = None
    """The teacher's guidance. Unset: 5; 1 on nano; two experts: [4, 3], or 3.5 from images."""

    def for_teacher(self, run: Run) -> TeacherOptions:
        chosen = self.model_dump(include={*TeacherOptions.model_fields}, exclude_none=True)
        return teacher_options(run, **chosen)


def teacher_options(run: Run, **chosen: object) -> TeacherOptions:
    """Fill in what is not `chosen` with the codec's defaults, if it has any."""
    defaults = getattr(family_of(run).codec, "teacher_options", {})
    teacher = Denoiser.find(run, "teacher")
    if teacher and teacher.boundary is not None:  # as Wan2.2's I2V and T2V are published
        defaults = {"teacher_guidance": 3.5 if image_fields(run) else (4.0, 3.0)} | defaults
    return TeacherOptions(**defaults | chosen)


def teacher_sampler(run: Run, options: TeacherOptions) -> Sampler:
    steps = spaced_timesteps(options.teacher_steps, options.teacher_shift)
    teacher = Denoiser.find(run, "teacher")
    if teacher is None:
        raise UsageError("this recipe has no teacher")
    return Sampler(teacher, steps, "euler", options.teacher_guidance)
