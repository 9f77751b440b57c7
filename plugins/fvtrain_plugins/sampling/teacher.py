"""The teacher's own videos, which a run's are compared with."""

from pydantic import PositiveFloat, PositiveInt

from fvtrain import Options, Run
from fvtrain_plugins.sampling.plugin import spaced_timesteps
from fvtrain_plugins.sampling.sampler import Sampler


class TeacherOptions(Options):
    teacher_steps: PositiveInt = 48
    """Euler steps for the teacher's videos."""
    teacher_shift: PositiveFloat = 5.0
    """Their shift."""
    teacher_guidance: float = 5.0
    """Their guidance."""


def teacher_sampler(run: Run, options: TeacherOptions) -> Sampler:
    steps = spaced_timesteps(options.teacher_steps, options.teacher_shift)
    return Sampler(run.services["denoiser.teacher"], steps, "euler", options.teacher_guidance)
