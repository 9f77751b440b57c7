"""What older checkpoints and run folders need in order to be read like today's.

Migrations change only the copy in memory, after its checksum has been verified.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fvtrain.config.recipe import Key
from fvtrain.plugins.loading import Plugin


def migrate_state(state: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's `state.json`, with the entries that were added since it was written.

    `bases` stays absent from version 1, as it takes the weight files to work that out.
    """
    defaults = {
        "directory": str(checkpoint.resolve().parent),
        "recipe_name": checkpoint.absolute().parent.name,
        "provenance": {},
        "commits": {},
        "held": {},
        "stretches": [],
    }
    return defaults | state


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """A run folder's `train_config.json`, with the entries that were added since."""
    return {"held": {}} | config


def add_newer_options(state: dict[str, Any], plugins: Mapping[str, Plugin]) -> dict[Key, Any]:
    """Fill the stored recipe in with the plugins' `earlier_defaults`, for options that it lacks.

    Returns the options that now have such a value, by key.
    """
    stored_tables, options = state["recipe"]["plugins"], {}
    for name in plugins.keys() & stored_tables.keys():
        for option, value in plugins[name].earlier_defaults.items():
            if stored_tables[name].setdefault(option, value) == value:
                key: Key = ("plugins", name, option)
                options[key] = value
    return options


def lists_user_keys(state: dict[str, Any]) -> bool:
    """Whether the checkpoint says which keys the user set. Version 1 does not."""
    return bool(state["provenance"])


def has_same_plugins(state: dict[str, Any], plugins: Iterable[str], ignored: set[str]) -> bool:
    """The best sign that a run which began in version 1, and so names no recipe, had this one."""
    added_or_removed = set(state["plugin_kinds"]) ^ set(plugins)
    return added_or_removed <= ignored
