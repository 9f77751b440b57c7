"""A role: a named model with its own optimizer, schedule, clip norm and update count."""

import math
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fvtrain.config.settings import GroupOptions, RoleOptions
from fvtrain.parallel.ranks import local
from fvtrain.roles.placement import Blueprint, named_tensors

Phase = Literal["critic", "student"]  # the two kinds of update in a step
MakeOptimizer = Callable[[list[dict[str, Any]], RoleOptions], torch.optim.Optimizer]


def adamw(groups: list[dict[str, Any]], options: RoleOptions) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=True)


def schedule_factor(options: RoleOptions, update: int, total: int) -> float:
    """The share of the peak rate for `update`, counted from 0, out of `total`."""
    if update < options.warmup:
        return (update + 1) / options.warmup
    progress = min(1.0, (update - options.warmup) / max(1, total - options.warmup))
    if options.schedule == "cosine_restarts" and progress < 1:
        progress = progress * options.cycles % 1
    match options.schedule:
        case "constant":
            height = 1.0
        case "linear":
            height = 1 - progress
        case "polynomial":
            height = (1 - progress) ** options.power
        case "cosine" | "cosine_restarts" | "cosine_clamped":
            height = (1 + math.cos(math.pi * progress)) / 2
    if options.schedule == "cosine_clamped":
        return max(options.floor, height)
    return options.floor + (1 - options.floor) * height


class Role:
    module: nn.Module
    blocks: nn.ModuleList
    optimizer: torch.optim.Optimizer

    def __init__(
        self, name: str, kind: str, options: RoleOptions, trainable: bool, expected_updates: int
    ) -> None:
        self.name, self.kind, self.options, self.trainable = name, kind, options, trainable
        self.schedule_updates = options.schedule_updates or expected_updates
        self.updates = 0
        self.learns_in: Phase | None = None  # None: from any loss whose gradient reaches it
        # The optimizer groups that the model defines, as globs of names. Set them in `configure`.
        self.groups: dict[str, list[str]] = {}
        self.parameters: dict[str, Tensor] = {}  # those that this role trains
        self.buffers: dict[str, Tensor] = {}
        self.sharded_units: list[nn.Module] = []  # the submodules that FSDP gathers one by one
        self.streamed: list[Tensor] = []  # the model's frozen weights that stay on the host
        self.metadata: dict[str, str] = {}
        # In a run that only samples, no role is trainable. This says whether it was in training.
        self.learned = trainable
        # JSON that describes the base weights, which a checkpoint leaves out. It is saved.
        self.base: dict[str, Any] = {}

    def attach(self, blueprint: Blueprint, trained: list[str], optimizer: MakeOptimizer) -> None:
        """Take a placed model, of which this role trains the parameters named in `trained`."""
        self.module, self.metadata = blueprint.module, dict(blueprint.metadata)
        self.blocks, self.streamed = blueprint.blocks, blueprint.streamed
        self.sharded_units = [unit for unit in self.module.modules() if hasattr(unit, "reshard")]
        if not self.trainable:
            return
        tensors = named_tensors(self.module)
        self.parameters = {name: tensors[name] for name in trained}
        self.buffers = {n: t for n, t in tensors.items() if not isinstance(t, nn.Parameter)}
        self.optimizer = optimizer(self._groups(), self.options)

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "module")

    def learns_from(self, phase: Phase) -> bool:
        return self.trainable and self.learns_in in (None, phase)

    @property
    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint stores of the model."""
        return self.parameters | self.buffers

    def learning_rates(self) -> dict[str, float]:
        """Each group's rate in the latest update, or in the first if there has been none."""
        factor = schedule_factor(self.options, max(self.updates - 1, 0), self.schedule_updates)
        return {group["name"]: group["peak_lr"] * factor for group in self.optimizer.param_groups}

    def local_gradients(self) -> list[Tensor]:
        return [local(p.grad) for p in self.parameters.values() if p.grad is not None]

    def update(self, gradients: list[Tensor], norm: float) -> None:
        if 0 < self.options.clip < norm:
            torch._foreach_mul_(gradients, self.options.clip / (norm + 1e-6))
        self.updates += 1
        rates = self.learning_rates()
        for group in self.optimizer.param_groups:
            group["lr"] = rates[group["name"]]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def group_members(self, parameter_names: Iterable[str]) -> dict[str, list[str]]:
        """Each parameter goes to the first group that matches it, the recipe's groups first."""
        patterns = {name: group.match for name, group in self.options.groups.items() if group.match}
        patterns |= {name: globs for name, globs in self.groups.items() if name not in patterns}
        members: dict[str, list[str]] = {}
        for name in parameter_names:
            members.setdefault(_first_match(name, patterns), []).append(name)
        return members

    def _groups(self) -> list[dict[str, Any]]:
        groups = []
        for name, members in self.group_members(self.parameters).items():
            chosen = self.options.groups.get(name, GroupOptions()).model_dump(exclude_none=True)
            rate = chosen.get("lr", self.options.lr)
            decay = chosen.get("weight_decay", self.options.weight_decay)
            groups.append(
                {
                    "name": name,
                    "params": [(member, self.parameters[member]) for member in members],
                    "lr": rate,
                    "peak_lr": rate,
                    "weight_decay": decay,
                }
            )
        return groups


def _first_match(parameter: str, patterns: dict[str, list[str]]) -> str:
    for group, globs in patterns.items():
        if any(fnmatchcase(parameter, glob) for glob in globs):
            return group
    return "default"
