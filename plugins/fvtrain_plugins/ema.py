"""Exponential moving averages of weights, kept shard by shard in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from fvtrain import Options, Role, Run, UsageError, hookimpl, local, suggest


class Ema:
    """Averages each role's weights over its own updates, and saves `ROLE_ema.safetensors`."""

    provides = ("ema",)

    class Options(Options):
        decay: Annotated[float, Field(ge=0, lt=1)] = 0.99
        """average ← decay·average + (1 − decay)·weights, after each of the role's updates."""
        start: NonNegativeInt = 0
        """The average begins as a copy of the weights after this many of the role's updates."""
        roles: list[str] | None = None
        """Unset: the student and the Predictor, where they learn."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.averages: dict[Role, dict[str, Tensor]] = {}

    @hookimpl
    def check(self, run: Run) -> None:
        learning = [role for role in run.roles.values() if role.trainable]
        names = {name for role in learning for name in (role.name, role.kind)}
        for name in set(self.options.roles or ()) - names:
            problem = f"'{name}' is no role that learns. {suggest(name, names)}"
            raise run.recipe.error(("plugins", "ema", "roles"), problem)
        wanted = {"student", "predictor"} if self.options.roles is None else {*self.options.roles}
        self.roles = [role for role in learning if {role.name, role.kind} & wanted]

    @hookimpl(trylast=True)
    def setup(self) -> None:
        # Allocated now, so that a job that does not fit fails at once and not at `start`.
        for role in self.roles:
            self.averages[role] = {n: p.detach().clone() for n, p in role.parameters.items()}

    @hookimpl
    def after_optimizer(self, role: Role) -> None:
        if role not in self.averages:
            return
        averages = [local(average) for average in self.averages[role].values()]
        weights = [local(weight) for weight in role.parameters.values()]
        if role.updates <= self.options.start:
            torch._foreach_copy_(averages, weights)
        else:
            torch._foreach_lerp_(averages, weights, 1 - self.options.decay)

    def started(self) -> list[Role]:
        return [role for role in self.roles if role.updates >= self.options.start]

    @contextmanager
    def applied(self, run: Run) -> Iterator[None]:
        """Let the roles whose average has started use it for a while."""
        with ExitStack() as stack:
            for role in self.started():
                stack.enter_context(run.use_weights(role, self.averages[role]))
            yield

    @hookimpl
    def on_save(self, run: Run) -> None:
        for role in self.started():
            run.save_as(f"{role.name}_ema.safetensors", role, self.averages[role] | role.buffers)

    @hookimpl
    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{role.name}/{name}": average
            for role, averages in self.averages.items()
            for name, average in averages.items()
        }

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        if unmatched := sorted(own.keys() ^ state.keys()):
            raise UsageError(f"the saved EMA and this run's differ, first in {unmatched[0]}")
        for name, average in own.items():
            local(average).copy_(local(state[name]))
