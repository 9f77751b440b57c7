"""Spares FSDP the traffic that an update does not need."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fvtrain.errors import RunError
from fvtrain.roles import Role


def _units(roles: Iterable[Role]) -> list[Any]:
    """Each sharded submodule once, although roles may share a model."""
    return list(dict.fromkeys(unit for role in roles for unit in role.sharded_units))


@contextmanager
def staying_gathered(roles: Iterable[Role]) -> Iterator[None]:
    """Roles with `keep_gathered` gather each weight once. Their weights must not change in here."""
    units = _units(role for role in roles if role.options.keep_gathered)

    def set_resharding(wanted: bool) -> None:
        for unit in units:
            unit.set_reshard_after_forward(wanted, recurse=False)
            unit.set_reshard_after_backward(wanted, recurse=False)

    set_resharding(False)
    try:
        yield
    finally:
        set_resharding(True)
        for unit in units:
            unit.reshard()


def drop_gathered(roles: Iterable[Role]) -> None:
    """Before weights change, or a gathered copy would go on being used."""
    for unit in _units(role for role in roles if role.options.keep_gathered):
        unit.reshard()


def reduce_over_replicas(roles: Iterable[Role], wanted: bool) -> None:
    """Until it is wanted, each replica adds up its own gradients."""
    for unit in _units(roles):
        unit.set_requires_all_reduce(wanted, recurse=False)


def refuse_unreduced(roles: Iterable[Role]) -> None:
    """FSDP reduces what a replica has added up only if the last micro-batch adds to it."""
    for role in roles:
        groups = (unit._get_fsdp_state()._fsdp_param_group for unit in _units([role]))
        if any(group and group._partial_reduce_output is not None for group in groups):
            raise RunError(
                f"a part of role '{role.name}' had a gradient in an update, but not in its last "
                "micro-batch; set parallel.reduce_once = false"
            )
