"""Finds what a recipe says about roles and plugins that cannot work, or would have no effect."""

import json
from typing import Any

from fvtrain.config.recipe import Recipe
from fvtrain.config.settings import MODEL_KEYS, RoleOptions
from fvtrain.errors import UsageError, listed, suggest
from fvtrain.plugins.host import RunView
from fvtrain.plugins.loading import KINDS
from fvtrain.roles.placement import Blueprint
from fvtrain.roles.role import Role

DECAYING = ("linear", "cosine", "cosine_restarts", "cosine_clamped", "polynomial")
# The keys that only some schedules read, each with those schedules.
SCHEDULE_KEYS = {
    "cycles": ("cosine_restarts",),
    "power": ("polynomial",),
    "floor": DECAYING,
    "schedule_updates": DECAYING,
}


def check_kinds(run: RunView) -> None:
    """A model's plugin with a misspelt kind would be left out of sampling and export."""
    for name, plugin in run.plugins.items():
        if plugin.kind not in KINDS:
            hint = suggest(str(plugin.kind), KINDS)
            raise UsageError(f"plugin '{name}' has the unknown kind '{plugin.kind}'. {hint}")


def check_role_names(run: RunView) -> None:
    known = {name for role in run.roles.values() for name in (role.name, role.kind)}
    if unknown := sorted(run.settings.roles.keys() - known):
        problem = f"no plugin uses this role. {suggest(unknown[0], known)}"
        raise run.recipe.error(("roles", unknown[0]), problem)


def check_role_tables(run: RunView) -> None:
    for name, options in run.settings.roles.items():
        roles = [role for role in run.roles.values() if name in (role.name, role.kind)]
        known = {"default", *(group for role in roles for group in role.groups)}
        for group, table in options.groups.items():
            if not table.match and group not in known:
                problem = f"is no group of the model, and has no `match`. {suggest(group, known)}"
                raise run.recipe.error(("roles", name, "groups", group), problem)
        _note_unused_keys(run, name, roles)


def _note_unused_keys(run: RunView, table: str, roles: list[Role]) -> None:
    """Warn of keys in `[roles.TABLE]` that none of its `roles` reads."""
    schedules = {role.options.schedule for role in roles if role.trainable}
    if not schedules:
        changed = run.settings.roles[table].model_dump(exclude_defaults=True)
        if unused := changed.keys() - MODEL_KEYS:
            run.note(f"roles.{table} is frozen, so its {', '.join(sorted(unused))} do not apply")
        return
    reason = f"the schedule is {' or '.join(sorted(schedules))}"
    for key, readers in SCHEDULE_KEYS.items():
        if schedules.isdisjoint(readers):
            run.note_unused(("roles", table, key), reason)


def check_losses(run: RunView) -> None:
    if not run.implementers("student_loss"):
        raise UsageError(f"{run.recipe.name}: no selected plugin has a student_loss")
    key, updates = ("run", "critic_updates"), run.settings.run.critic_updates
    if bool(updates) != bool(run.implementers("critic_loss")):
        problem = "must be above 0 if a selected plugin has a critic_loss, and 0 if none has"
        raise run.recipe.error(key, problem)
    critics = [r.name for r in run.roles.values() if r.trainable and r.learns_in == "critic"]
    if critics and not updates:
        raise run.recipe.error(key, f"is 0, so {listed(critics)} would never learn")


def check_groups_are_filled(run: RunView, role: Role, trained: list[str]) -> None:
    empty = sorted(role.options.groups.keys() - role.group_members(trained).keys())
    if not empty:
        return
    role_table = run.settings.roles.get(role.name, RoleOptions())
    table = role.name if empty[0] in role_table.groups else role.kind
    problem = f"holds no parameter; check its `match` against names like {trained[-1:]}"
    raise run.recipe.error(("roles", table, "groups", empty[0]), problem)


def check_facts(recipe: Recipe, facts: dict[str, Any]) -> None:
    """Refuse a queued job whose data has changed since it was submitted."""
    current = json.loads(json.dumps(facts))
    if changed := [name for name, fact in recipe.facts.items() if current.get(name) != fact]:
        raise UsageError(
            f"the data of {recipe.name} has changed since the job was submitted "
            f"({listed(changed)}); submit it again"
        )


def check_streaming(run: RunView, role: Role, blueprint: Blueprint) -> None:
    if role.options.stream and all(p.requires_grad for p in blueprint.blocks.parameters()):
        problem = f"is for frozen blocks, and '{role.name}' has none; use LoRA, or offload"
        raise run.recipe.error(("roles", role.kind, "stream"), problem)
