"""Refuses weights that are named for a role which does not exist, as they would be ignored."""

from collections.abc import Callable, Iterable, Iterator

from fvtrain import Run
from fvtrain.errors import suggest

SIDES = ("_high", "_low")
COMMAND_ROLES = ("teacher", "base")  # `eval` and `export` declare these once the model is open


def is_low_noise(role_name: str) -> bool:
    """Whether the role is the low-noise one of two experts."""
    return role_name.endswith("_low")


def check_role_names(run: Run, family: str, trained_roles: Callable[[], Iterable[str]]) -> None:
    """Check a recipe that is opened for sampling, and so lacks roles such as the critic."""
    sides = [side for side in ("", *SIDES) if not side or f"student{side}" in run.roles]
    known = {name for role in run.roles.values() for name in (role.name, role.kind)}
    known |= {kind + side for kind in COMMAND_ROLES for side in sides}
    unknown = [key for key in _named_roles(run, family) if key[-1] not in known]
    if not unknown:
        return
    for name in trained_roles():
        known |= {name, *(name.removesuffix(side) for side in SIDES)}
    for key in unknown:
        if key[-1] not in known:
            raise run.recipe.error(key, f"no such role. {suggest(key[-1], known)}")


def _named_roles(run: Run, family: str) -> Iterator[tuple[str, ...]]:
    """Yield the recipe's keys that give a role weights. Each ends in the role's name."""
    tables = (family, "roles"), ("stored_weights", "roles"), ("stored_weights", "bases")
    for plugin, key in tables:
        by_role = run.plugins[plugin].table.get(key) if plugin in run.plugins else None
        if isinstance(by_role, dict):
            yield from (("plugins", plugin, key, name) for name in by_role)
