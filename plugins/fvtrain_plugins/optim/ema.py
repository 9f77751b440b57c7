"""Exponential moving averages of weights, kept shard by shard in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from fvtrain import Blueprint, Options, Role, Run, UsageError, hookimpl, local
from fvtrain.errors import suggest
from fvtrain.roles.placement import named_tensors
from fvtrain_plugins.api import EMA, Denoiser, Expert, trial_options


class Ema:
    """Averages each role's weights over its own updates, and saves `ROLE_ema.safetensors`."""

    provides = (EMA,)

    class Options(Options):
        decay: Annotated[float, Field(ge=0, lt=1)] = 0.99
        """average ← decay·average + (1 − decay)·weights, after each of the role's updates."""
        width: Annotated[float, Field(gt=0, le=0.28)] | None = None
        """In place of `decay`, a power average whose deviation is this share of the updates."""
        start: NonNegativeInt = 0
        """The average begins as a copy of the weights after this many of the role's updates."""
        roles: list[str] | None = None
        """The roles to average. Unset: the student and the Predictor, if they are trained."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.decay = options.decay if options.width is None else None
        self.exponent = _exponent_for(options.width) if options.width else 0.0
        self.averages: dict[Role, dict[str, Tensor]] = {}
        # For averages that `model_of` has handed out: the expert, and the frozen model it calls.
        self._experts: dict[Role, Expert] = {}
        self._twins: dict[Role, Role] = {}
        self._blueprints: dict[torch.nn.Module, Blueprint] = {}  # unloaded copies, by the original

    def model_of(self, denoiser: Denoiser) -> Denoiser:
        averaged = copy(denoiser)
        averaged.experts = [self._averaged(expert) for expert in denoiser.experts]
        return averaged

    def _averaged(self, expert: Expert) -> Expert:
        if not expert.role.trainable:
            return expert
        if expert.role.is_loaded and expert.role not in self._experts:
            raise UsageError("ask for the EMA's model_of(...) in configure, before models load")
        # `setup` gives the copy its role. The extras, such as an adapter's name, stay shared.
        return self._experts.setdefault(expert.role, copy(expert))

    @hookimpl
    def check(self, run: Run) -> None:
        learning = [role for role in run.roles.values() if role.trainable]
        names = {name for role in learning for name in (role.name, role.kind)}
        if unknown := sorted(set(self.options.roles or ()) - names):
            problem = f"'{unknown[0]}' is no role that learns. {suggest(unknown[0], names)}"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        wanted = {"student", "predictor"} if self.options.roles is None else {*self.options.roles}
        self.roles = [role for role in learning if {role.name, role.kind} & wanted]
        if lacking := [role.name for role in self._experts if role not in self.roles]:
            problem = f"must hold {', '.join(lacking)}, whose average a plugin calls"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        self._note_late_start(run)
        if self.decay is None:
            run.note_unused(run.key_of(self, "decay"), "width is set")

    def _note_late_start(self, run: Run) -> None:
        """Warn if averaging would never start, unless `--set` has only shortened the run."""
        options, key = run.settings.run, run.key_of(self, "start")
        overridden = run.recipe.provenance()["command_line_keys"]
        is_trial = "run.steps" in overridden and ".".join(key) not in overridden
        per_step = [options.critic_updates if r.learns_in == "critic" else 1 for r in self.roles]
        updates = options.steps * max(per_step, default=1)
        if self.options.start > updates and not is_trial:
            run.note_unused(key, f"the run ends after {updates} updates, with no average")

    @trial_options.impl
    def trial_options(self) -> dict[str, Any]:
        return {"start": 0}

    @hookimpl(trylast=True)
    def before_load(self, run: Run, blueprint: Blueprint) -> None:
        if self._experts:  # roles may share a module, so it is not yet known whose this is
            self._blueprints[blueprint.module] = run.copy_of(blueprint)

    @hookimpl(trylast=True)
    def setup(self, run: Run) -> None:
        # Allocated now, so that a job that does not fit fails at once and not at `start`.
        for role in self.roles:
            if role in self._experts:
                self.averages[role] = self._make_twin(run, role)
            else:
                self.averages[role] = {n: p.detach().clone() for n, p in role.parameters.items()}
        self._blueprints.clear()

    def _make_twin(self, run: Run, role: Role) -> dict[str, Tensor]:
        """Build a frozen copy of the role's model. Return its parameters that hold the average."""
        blueprint = run.copy_of(self._blueprints[role.module])
        twin = run.frozen_twin(role, blueprint, f"{role.name}_ema")
        self._twins[role] = self._experts[role].role = twin
        tensors = named_tensors(twin.module)
        for name, weight in role.weights.items():
            local(tensors[name]).copy_(local(weight))
        return {name: tensors[name] for name in role.parameters}

    @hookimpl
    def on_weights_replaced(self, role: Role) -> None:
        """Copy the buffers, which are not averaged."""
        if role in self._twins and role.buffers:
            tensors = named_tensors(self._twins[role].module)
            for name, buffer in role.buffers.items():
                tensors[name].copy_(buffer)

    @hookimpl
    def after_optimizer(self, role: Role) -> None:
        if role not in self.averages:
            return
        averages = [local(average) for average in self.averages[role].values()]
        weights = [local(weight) for weight in role.parameters.values()]
        if role.updates <= self.options.start:
            torch._foreach_copy_(averages, weights)
        else:
            torch._foreach_lerp_(averages, weights, 1 - self._decay_after(role))
        self.on_weights_replaced(role)

    def _decay_after(self, role: Role) -> float:
        if self.decay is not None:
            return self.decay
        return float((1 - 1 / (role.updates - self.options.start)) ** (self.exponent + 1))

    def held_for(self, role: Role) -> list[Tensor]:
        if role in self._twins:
            return list(self._twins[role].module.parameters())
        return list(self.averages.get(role, {}).values())

    def started(self) -> list[Role]:
        return [role for role in self.roles if role.updates >= self.options.start]

    @contextmanager
    def applied(self, run: Run) -> Iterator[None]:
        """Swap the started averages into their roles."""
        with ExitStack() as stack:
            for role in self.started():
                averages = self.averages[role]
                if role in self._twins:  # the twin must keep the average during the swap
                    averages = {name: value.detach().clone() for name, value in averages.items()}
                stack.enter_context(run.use_weights(role, averages))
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
        averages = self.state_dict()
        if unmatched := sorted(averages.keys() ^ state.keys()):
            raise UsageError(f"the saved EMA and this run's differ, first in {unmatched[0]}")
        for name, average in averages.items():
            local(average).copy_(local(state[name]))


def _exponent_for(width: float) -> float:
    """Return the γ at which the weights t^γ have that deviation (Karras et al., 2312.02696)."""
    # width² = (γ + 1) / ((γ + 2)² (γ + 3)), which is a cubic in γ.
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())
