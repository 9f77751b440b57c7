"""Rebuilds a trained model from a run folder, a checkpoint, an export or a recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fvtrain import (
    Checkpoint,
    Recipe,
    Run,
    Settings,
    UsageError,
    load_plugins,
    load_recipe,
    refuse_stored_code,
    shipped_recipes,
)
from fvtrain_plugins.weights.starts import EXPORT_RECIPE, EXPORT_VERSION, Trained, stored_table

__all__ = [
    "EXPORT_RECIPE",
    "EXPORT_VERSION",
    "model_tables",
    "open_source",
    "sampling_run",
    "starting_point",
]


def open_source(source: str, *, raw: bool = False, overrides: Sequence[str] = ()) -> Run:
    """A one-process run that can sample once `run.call("setup")` has loaded its weights.

    A recipe gives the weights that it would start from.
    """
    path = Path(source).expanduser().resolve()
    if path.is_dir():
        trained = Trained.at(path, raw)
        if trained.checkpoint:
            return _from_checkpoint(trained, trained.checkpoint, overrides)
        return sampling_run(trained.tables, path, overrides, precision=trained.precision)
    if path.suffix != ".toml" and source not in shipped_recipes():
        raise UsageError(f"'{source}' is no run folder, checkpoint, export or recipe")
    whole = load_recipe(source, overrides)
    settings, plugins = whole.validate(Settings, whole.values), load_plugins(whole)
    values = {
        "run": {"device": settings.run.device},
        "precision": settings.precision.model_dump(),
        "plugins": {name: each.table for name, each in plugins.items() if each.kind == "model"},
    }
    recipe = Recipe(whole.name)
    recipe.merge(values, source, Path.cwd())
    return Run(recipe, training=False, world=1)


def model_tables(run: Run) -> dict[str, Any]:
    return {name: plugin.table for name, plugin in run.plugins.items() if plugin.kind == "model"}


def starting_point(run: Run) -> Run:
    """The student as `run` first loaded it, on the same ranks and in the same precision."""
    resolved, recipe = run.resolved_recipe(), Recipe(run.recipe.name)
    values = {table: resolved[table] for table in ("run", "parallel", "precision")}
    tables = model_tables(run)
    if stored := run.services.get("stored_weights"):
        starts = {role.name: stored.start_of(run, role) for role in run.roles.values()}
        tables["stored_weights"] = stored_table(starts)
    recipe.classes = run.recipe.classes
    recipe.merge(values | {"plugins": tables}, run.recipe.name, Path.cwd())
    return Run(recipe, training=False)


def sampling_run(
    tables: dict[str, Any],
    folder: Path,
    overrides: Sequence[str],
    trusted: bool = False,
    precision: dict[str, Any] | None = None,
) -> Run:
    recipe = Recipe(folder.name)
    recipe.merge({"precision": precision or {}, "plugins": tables}, str(folder), folder)
    for assignment in overrides:
        recipe.override(assignment)
    if not trusted:
        refuse_stored_code(recipe, folder)
    return Run(recipe, training=False, world=1)


def _from_checkpoint(trained: Trained, checkpoint: Checkpoint, overrides: Sequence[str]) -> Run:
    tables = trained.tables | {"stored_weights": stored_table(trained.starts)}
    run = sampling_run(tables, trained.path, overrides, precision=trained.precision)
    starts = trained.starts
    used = {role: start.top for role, start in starts.items() if start.top and role in run.roles}
    checkpoint.verify(top.path.name for top in used.values())
    run.note(f"{trained}: {', '.join(trained.descriptions[role] for role in used)}")
    for old, new in checkpoint.moved.items():
        run.note(f"{old} has moved with the run, to {new}")
    run.services["checkpoint"] = checkpoint
    return run
