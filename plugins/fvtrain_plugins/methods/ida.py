"""Implicit distribution alignment (SenseFlow; Ge et al., arXiv 2506.00523)."""

from typing import Annotated

from pydantic import Field

from fvtrain import Options, Role, Run, hookimpl, local
from fvtrain_plugins.api import DMD, critic_of, sampler_of


class Ida:
    """Moves the critic's weights towards the student's, so that the critic lags less."""

    needs = (DMD,)

    class Options(Options):
        decay: Annotated[float, Field(ge=0, le=1)] = 0.97
        """critic ← decay·critic + (1 − decay)·student, after each of the student's updates."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl(trylast=True)  # once both models are loaded
    def setup(self, run: Run) -> None:
        self.pairs = sampler_of(run).student.paired_with(critic_of(run))

    @hookimpl
    def after_optimizer(self, role: Role) -> None:
        for student, critic in self.pairs.get(role, {}).values():
            # Only one of the two may be offloaded.
            local(critic).lerp_(local(student).to(critic.device), 1 - self.options.decay)
