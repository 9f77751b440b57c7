"""Finds what a recipe says about roles and plugins that cannot work, or would have no effect."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fvtrain.config.recipe import Key, Recipe
from fvtrain.config.settings import RoleOptions, Settings
from fvtrain.errors import UsageError, listed, suggest
from fvtrain.plugins.loading import KINDS, Plugin
from fvtrain.roles.role import Role

# These matter to a frozen model too, as a gradient may pass through it.
OF_THE_MODEL = {"offload", "compile", "recompute_every", "keep_attention", "keep_gathered"}
# The keys that only some schedules read, and those schedules.
FALLING = ("linear", "cosine", "cosine_restarts", "cosine_clamped", "polynomial")
OF_SCHEDULES = {
    "cycles": ("cosine_restarts",),
    "power": ("polynomial",),
    "floor": FALLING,
    "schedule_updates": FALLING,
}


def check_kinds(plugins: Mapping[str, Plugin]) -> None:
    """A model's plugin with a misspelt kind would be left out of sampling and export."""
    for name, plugin in plugins.items():
        if plugin.kind not in KINDS:
            hint = suggest(str(plugin.kind), KINDS)
            raise UsageError(f"plugin '{name}' has the unknown kind '{plugin.kind}'. {hint}")


def check_role_names(recipe: Recipe, settings: Settings, roles: Collection[Role]) -> None:
    known = {name for role in roles for name in (role.name, role.kind)}
    if unknown := sorted(settings.roles.keys() - known):
        problem = f"no plugin uses this role. {suggest(unknown[0], known)}"
        raise recipe.error(("roles", unknown[0]), problem)


def check_group_names(
    recipe: Recipe, name: str, options: RoleOptions, roles: Collection[Role]
) -> None:
    """`roles` are those that take the table `roles.NAME`."""
    own = {"default", *(group for role in roles for group in role.groups)}
    for group, table in options.groups.items():
        if not table.match and group not in own:
            problem = f"is no group of the model, and has no `match`. {suggest(group, own)}"
            raise recipe.error(("roles", name, "groups", group), problem)


def note_idle_keys(
    name: str,
    options: RoleOptions,
    roles: Collection[Role],
    note: Callable[[str], None],
    note_unused: Callable[[Key, str], None],
) -> None:
    schedules = {role.options.schedule for role in roles if role.trainable}
    if not schedules:
        if idle := options.model_dump(exclude_defaults=True).keys() - OF_THE_MODEL:
            note(f"roles.{name} is frozen, so its {', '.join(sorted(idle))} do not apply")
        return
    for key, readers in OF_SCHEDULES.items():
        if schedules.isdisjoint(readers):
            note_unused(("roles", name, key), f"the schedule is {' or '.join(sorted(schedules))}")


def check_groups_are_filled(
    recipe: Recipe, settings: Settings, role: Role, trained: list[str]
) -> None:
    empty = sorted(role.options.groups.keys() - role.group_members(trained).keys())
    if not empty:
        return
    own_table = settings.roles.get(role.name, RoleOptions())
    table = role.name if empty[0] in own_table.groups else role.kind
    problem = f"holds no parameter; check its `match` against names like {trained[-1:]}"
    raise recipe.error(("roles", table, "groups", empty[0]), problem)


def check_facts(recipe: Recipe, facts: dict[str, Any]) -> None:
    now = json.loads(json.dumps(facts))
    if changed := [name for name, fact in recipe.facts.items() if now.get(name) != fact]:
        raise UsageError(
            f"the data of {recipe.name} has changed since the job was submitted "
            f"({listed(changed)}); submit it again"
        )
