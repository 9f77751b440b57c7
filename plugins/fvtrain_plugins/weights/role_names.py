"""Weights that are named for a role which does not exist would be dropped."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fvtrain import Run, suggest

SIDES = ("_high", "_low")
OF_COMMANDS = ("teacher", "base")  # which `eval` and `export` declare once the model is open


def named_roles(tables: Mapping[str, Any], family: str) -> Iterator[tuple[str, ...]]:
    """The keys of the plugins' `tables` that give a role weights. Each ends in the role's name."""
    for plugin, key in (
        (family, "roles"),
        ("stored_weights", "roles"),
        ("stored_weights", "bases"),
    ):
        if isinstance(by_role := tables.get(plugin, {}).get(key), dict):
            yield from (("plugins", plugin, key, name) for name in by_role)


def check_role_names(run: Run, family: str, trained_roles: Callable[[], Iterable[str]]) -> None:
    """For a run that only samples, and so lacks roles such as the critic that training has."""
    sides = [side for side in ("", *SIDES) if not side or f"student{side}" in run.roles]
    known = {name for role in run.roles.values() for name in (role.name, role.kind)}
    known |= {kind + side for kind in OF_COMMANDS for side in sides}
    tables = {name: plugin.table for name, plugin in run.plugins.items()}
    unknown = [key for key in named_roles(tables, family) if key[-1] not in known]
    if not unknown:
        return
    for name in trained_roles():
        known |= {name, *(name.removesuffix(side) for side in SIDES)}
    for key in unknown:
        if key[-1] not in known:
            raise run.recipe.error(key, f"no such role. {suggest(key[-1], known)}")
