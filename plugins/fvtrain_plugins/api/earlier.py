"""Plugins of fvtrain 0.1 were found by the names of their services and methods. They still are."""

from collections.abc import Callable, Mapping
from typing import Any

from fvtrain import Blueprint, Role, Run


def adapt_blueprint(run: Run, role: Role, blueprint: Blueprint) -> None:
    for name, service in run.services.items():
        if name.startswith("adapter.") and (adapt := _unmarked(service, "adapt")):
            adapt(run, role, blueprint)


def on_model_call(
    run: Run, role: Role, inputs: tuple[object, ...], extras: Mapping[str, object]
) -> None:
    if count := _unmarked(run.services.get("monitor"), "count"):
        count(role, inputs, extras)


def on_export(run: Run) -> dict[str, dict[str, Any]]:
    """By plugin."""
    changes = {}
    for name, plugin in run.plugins.items():
        exported = _unmarked(plugin.instance, "exported_options")
        if exported and isinstance(options := exported(run), dict):
            changes[name] = options
    return changes


def _unmarked(plugin: object, name: str) -> Callable[..., object] | None:
    """The method, unless it is a hook's implementation, and is called as that."""
    method = getattr(plugin, name, None)
    return None if hasattr(method, "fvtrain_hook") else method
