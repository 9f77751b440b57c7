"""Finds the plugins that a recipe selects, and builds each with its validated options."""

import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoints, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fvtrain.errors import UsageError, suggest
from fvtrain.options import Options
from fvtrain.recipe import Recipe

KINDS = ("training", "model", "observer")


class Selection(Options):
    """The keys that every `[plugins.NAME]` table has."""

    enabled: bool = True
    """False switches off a plugin that a parent recipe selects."""
    plugin_file: Path | None = None
    """`file.py:Class`, to use a local file in place of an installed package."""


@dataclass
class Plugin:
    instance: Any
    table: dict[str, Any]  # resolved: defaults filled in, paths absolute

    @property
    def earlier_defaults(self) -> dict[str, Any]:
        """For options that older runs lack, the value under which they go on as they began."""
        return getattr(self.instance, "earlier_defaults", {})

    @property
    def kind(self) -> str:
        """`model` is needed for sampling too; an `observer` may change on a resume."""
        return getattr(self.instance, "kind", "training")


def load_plugins(recipe: Recipe) -> dict[str, Plugin]:
    plugins, installed = {}, entry_points(group="fvtrain.plugins")  # reads every package's list
    for name, table in recipe.values.get("plugins", {}).items():
        at = ("plugins", name)
        common = {key: value for key, value in table.items() if key in Selection.model_fields}
        own = {key: value for key, value in table.items() if key not in common}
        selection = recipe.validate(Selection, common, at)
        if not selection.enabled:
            continue
        plugin_class = recipe.classes.get(name) or _import_class(
            recipe, name, selection.plugin_file, installed
        )
        schema: type[BaseModel] | None = getattr(plugin_class, "Options", None)
        options = recipe.validate(schema or Options, own, at)
        resolved = selection.model_dump(mode="json", exclude_defaults=True)
        resolved |= options.model_dump(mode="json", by_alias=True)
        instance = plugin_class(options) if schema else plugin_class()
        plugins[name] = Plugin(instance, resolved)
    return plugins


def connect_services(plugins: dict[str, Plugin]) -> dict[str, Any]:
    """Match each plugin's `needs` with the one plugin that `provides` it."""
    providers: dict[str, str] = {}
    for name, plugin in plugins.items():
        for service in getattr(plugin.instance, "provides", ()):
            if providers.get(service, name) != name:
                raise UsageError(
                    f"plugins '{providers[service]}' and '{name}' both provide '{service}'; "
                    "switch one off with enabled = false"
                )
            providers[service] = name
    for name, plugin in plugins.items():
        for service in getattr(plugin.instance, "needs", ()):
            if service not in providers:
                raise UsageError(f"plugin '{name}' needs a plugin that provides '{service}'")
    return {service: plugins[name].instance for service, name in providers.items()}


def _import_class(recipe: Recipe, name: str, file: Path | None, installed: EntryPoints) -> Any:
    at = ("plugins", name)
    found = {entry.value: entry for entry in installed.select(name=name)}
    if file is None and not found:
        raise recipe.error(at, f"no such plugin is installed. {suggest(name, installed.names)}")
    if file is None and len(found) > 1:
        raise recipe.error(at, f"several packages claim this name: {', '.join(found)}")
    try:
        if file:
            return _import_file(file, name)
        (entry,) = found.values()
        return entry.load()
    except Exception as error:
        raise recipe.error(at, f"cannot be imported: {type(error).__name__}: {error}") from error


def _import_file(file: Path, name: str) -> Any:
    stem, _, class_name = file.name.rpartition(":")
    spec = spec_from_file_location(f"fvtrain_local_{name}", file.parent / stem)
    if spec is None or spec.loader is None:
        raise ValueError(f"plugin_file must read file.py:Class, not {file.name}")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, class_name)
