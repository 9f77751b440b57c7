"""Rebuilds a trained model from a run folder, a checkpoint, an export or a recipe."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fvtrain import Checkpoint, Recipe, Run, UsageError, load_plugins, load_recipe, shipped_recipes

EXPORT_RECIPE, EXPORT_VERSION = "fvtrain.json", 1


def open_source(source: str, *, raw: bool = False, overrides: Sequence[str] = ()) -> Run:
    """A one-process run that can sample once `run.call("setup")` has loaded its weights.

    A recipe gives the weights that it would start from.
    """
    path = Path(source).expanduser().resolve()
    if (path / EXPORT_RECIPE).is_file():
        if raw:
            raise UsageError(f"{path} is an export, with one set of weights; --raw does not apply")
        return sampling_run(_read_export(path / EXPORT_RECIPE), path, overrides)
    if path.is_dir():
        return _from_checkpoint(_find_checkpoint(path), raw, overrides)
    if path.suffix != ".toml" and source not in shipped_recipes():
        raise UsageError(f"'{source}' is no run folder, checkpoint, export or recipe")
    plugins = load_plugins(load_recipe(source, overrides))
    tables = {name: plugin.table for name, plugin in plugins.items() if plugin.kind == "model"}
    return sampling_run(tables, Path.cwd(), overrides=(), trusted=True)


def model_tables(run: Run) -> dict[str, Any]:
    return {name: plugin.table for name, plugin in run.plugins.items() if plugin.kind == "model"}


def starting_point(run: Run) -> Run:
    """The student as `run` first loaded it, on the same ranks and in the same precision."""
    resolved, recipe = run.resolved_recipe(), Recipe(run.recipe.name)
    values = {table: resolved[table] for table in ("run", "parallel", "precision")}
    recipe.classes = run.recipe.classes
    recipe.merge(values | {"plugins": model_tables(run)}, run.recipe.name, Path.cwd())
    return Run(recipe, training=False)


def sampling_run(
    tables: dict[str, Any], folder: Path, overrides: Sequence[str], trusted: bool = False
) -> Run:
    recipe = Recipe(folder.name)
    recipe.merge({"plugins": tables}, str(folder), folder)
    for assignment in overrides:
        recipe.override(assignment)
    for name, table in tables.items():
        key = ("plugins", name, "plugin_file")
        if "plugin_file" in table and not trusted and recipe.origins[key][0] != "--set":
            raise UsageError(
                f"{folder} needs a local plugin, and stored files never choose code to run. "
                f"If you trust it, pass --set {'.'.join(key)}={table['plugin_file']}"
            )
    return Run(recipe, training=False, world=1)


def _find_checkpoint(path: Path) -> Checkpoint:
    if (path / "state.json").exists():
        return Checkpoint(path)
    if saved := Checkpoint.all_in(path):
        return Checkpoint(saved[-1])
    raise UsageError(f"{path} is not a checkpoint or an export, and holds no checkpoint")


def _from_checkpoint(checkpoint: Checkpoint, raw: bool, overrides: Sequence[str]) -> Run:
    state, files = checkpoint.state, {}
    for role in state["updates"]:
        average = f"{role}_ema.safetensors"
        files[role] = (
            f"{role}.safetensors" if raw or average not in checkpoint.checksums else average
        )
    tables = {
        name: table
        for name, table in state["recipe"]["plugins"].items()
        if state["plugin_kinds"][name] == "model"
    }
    stored = tables.setdefault("stored_weights", {"roles": {}})["roles"]
    stored |= {role: str(checkpoint.path / file) for role, file in files.items()}
    run = sampling_run(tables, checkpoint.path, overrides)
    used = {role: file for role, file in files.items() if role in run.roles}
    checkpoint.verify(used.values())
    kinds = (
        f"{'raw' if file == f'{role}.safetensors' else 'EMA'} weights of {role}"
        for role, file in used.items()
    )
    run.note(f"{checkpoint.path}, step {state['student_step']}: {', '.join(kinds)}")
    run.services["checkpoint"] = checkpoint
    return run


def _read_export(path: Path) -> dict[str, Any]:
    try:
        export = json.loads(path.read_bytes())
        if export["format_version"] > EXPORT_VERSION:
            raise UsageError(
                f"{path} has format_version {export['format_version']}; upgrade fvtrain"
            )
        return dict(export["plugins"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from None
