"""Builds the plugins that a recipe selects, and connects their services."""

import sys
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import EntryPoints
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from fvtrain.config.options import Options
from fvtrain.config.recipe import Recipe
from fvtrain.errors import UsageError, suggest
from fvtrain.system.installed import entry_points

KINDS = ("training", "model", "observer")
T = TypeVar("T")


class Selection(Options):
    """The keys that every `[plugins.NAME]` table has."""

    enabled: bool = True
    """False switches off a plugin that a parent recipe selects."""
    plugin_file: Path | None = None
    """`file.py:Class`, to use a local file in place of an installed package."""
    plugin_sha256: str | None = None
    """The SHA-256 that the `plugin_file` must have. A run fills this in."""


@dataclass
class Plugin:
    instance: Any
    table: dict[str, Any]  # resolved: defaults filled in, paths absolute
    code: bytes | None = None  # of a `plugin_file`, as it was imported

    @property
    def earlier_defaults(self) -> dict[str, Any]:
        """For options that older runs lack, the value that keeps those runs' behaviour."""
        return getattr(self.instance, "earlier_defaults", {})

    @property
    def writes(self) -> tuple[str, ...]:
        """Globs of its files in the run folder. A new run does not start where those exist."""
        return getattr(self.instance, "writes", ())

    @property
    def kind(self) -> str:
        """`model` is needed for sampling too; an `observer` may change on a resume."""
        return getattr(self.instance, "kind", "training")


def load_plugins(recipe: Recipe) -> dict[str, Plugin]:
    plugins, installed = {}, entry_points(group="fvtrain.plugins")
    for name, table in recipe.values.get("plugins", {}).items():
        at = ("plugins", name)
        common = {key: value for key, value in table.items() if key in Selection.model_fields}
        specific = {key: value for key, value in table.items() if key not in common}
        selection = recipe.validate(Selection, common, at)
        if not selection.enabled:
            continue
        file = None if name in recipe.classes else selection.plugin_file
        code = _read_code(name, file, selection.plugin_sha256) if file else None
        plugin_class = recipe.classes.get(name) or _import_class(recipe, name, file, installed)
        schema: type[BaseModel] | None = getattr(plugin_class, "Options", None)
        options = recipe.validate(schema or Options, specific, at)
        resolved = selection.model_dump(mode="json", exclude_defaults=True)
        if code is not None:
            resolved["plugin_sha256"] = sha256(code).hexdigest()
        resolved |= options.model_dump(mode="json", by_alias=True)
        instance = plugin_class(options) if schema else plugin_class()
        plugins[name] = Plugin(instance, resolved, code)
    return plugins


class Service(str, Generic[T]):
    """A name for `provides` and `needs` that also says what `run.get` returns for it.

    `JUDGE = Service[Judge]("judge")`. Being a string, it is the same key as "judge".
    """

    __slots__ = ()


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


def file_and_class(plugin_file: str | Path) -> tuple[Path, str]:
    file, _, class_name = Path(plugin_file).name.rpartition(":")
    return Path(plugin_file).parent / file, class_name


def plugin_file_keys(resolved: dict[str, Any]) -> dict[str, dict[str, str]]:
    """The file and checksum of each plugin that the `resolved` recipe loads from a file."""
    return {
        name: {key: table[key] for key in ("plugin_file", "plugin_sha256")}
        for name, table in resolved["plugins"].items()
        if "plugin_sha256" in table
    }


def code_copy(folder: Path, table: dict[str, Any]) -> Path:
    """The path of the run folder's copy of the `plugin_file` in the resolved `table`."""
    file, _ = file_and_class(table["plugin_file"])
    return folder / "code" / str(table["plugin_sha256"])[:12] / file.name


def original_plugin_file(folder: Path, table: dict[str, Any]) -> str:
    """The `plugin_file` of `table`, or the run's copy if the file is gone or has been edited."""
    file, class_name = file_and_class(table["plugin_file"])
    if "plugin_sha256" not in table or not (copy := code_copy(folder, table)).is_file():
        return str(table["plugin_file"])
    is_unchanged = file.is_file() and file.read_bytes() == copy.read_bytes()
    return f"{file if is_unchanged else copy}:{class_name}"


def _read_code(name: str, plugin_file: Path, expected: str | None) -> bytes | None:
    file, _ = file_and_class(plugin_file)
    if not file.is_file():
        return None  # the import will say so
    code = file.read_bytes()
    if expected not in (None, sha256(code).hexdigest()):
        raise UsageError(
            f"{file} has been edited since the model was trained with it. Name the copy in the "
            f"run's code/{expected:.12}/, or pass --unset plugins.{name}.plugin_sha256"
        )
    return code


def _import_class(recipe: Recipe, name: str, file: Path | None, installed: EntryPoints) -> Any:
    at = ("plugins", name)
    entries = {entry.value: entry for entry in installed.select(name=name)}
    if file is None and not entries:
        raise recipe.error(at, f"no such plugin is installed. {suggest(name, installed.names)}")
    if file is None and len(entries) > 1:
        raise recipe.error(at, f"several packages claim this name: {', '.join(entries)}")
    try:
        if file:
            return _import_file(file, name)
        (entry,) = entries.values()
        return entry.load()
    except Exception as error:
        raise recipe.error(at, f"cannot be imported: {type(error).__name__}: {error}") from error


def _import_file(file: Path, name: str) -> Any:
    source, class_name = file_and_class(file)
    spec = spec_from_file_location(f"fvtrain_local_{name}", source)
    if spec is None or spec.loader is None:
        raise ValueError(f"plugin_file must read file.py:Class, not {file.name}")
    module = sys.modules[spec.name] = module_from_spec(spec)
    # Not from cached bytecode, which misses an edit that is made within a second.
    exec(compile(source.read_bytes(), source, "exec"), vars(module))
    return getattr(module, class_name)
