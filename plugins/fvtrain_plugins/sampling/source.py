"""Rebuilds a trained model from a run folder, a checkpoint, an export or a recipe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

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
from fvtrain_plugins.api import CHECKPOINT, Denoiser, name_of_family, teacher_of
from fvtrain_plugins.weights.files import is_whole
from fvtrain_plugins.weights.starts import (
    EXPORT_RECIPE,
    EXPORT_VERSION,
    STORED_WEIGHTS,
    Trained,
    start_of,
    stored_table,
    weight_keys,
)

__all__ = [
    "EXPORT_RECIPE",
    "EXPORT_VERSION",
    "model_tables",
    "open_for_scoring",
    "open_for_teacher",
    "open_source",
    "sampling_run",
    "starting_point",
]


def open_source(source: str, *, raw: bool = False, overrides: Sequence[str] = ()) -> Run:
    """A one-process run that can sample once `run.call("setup")` has loaded its weights.

    A recipe gives the weights that it would start from.
    """
    return _open(source, raw, overrides, _Purpose())


def open_for_scoring(source: str, raw: bool, overrides: Sequence[str], by_features: bool) -> Run:
    """The same on all ranks of the job, each with whole models unless `parallel` is set."""
    world = int(os.environ.get("WORLD_SIZE", "1"))
    if world > 1 and not any(each.startswith("parallel") for each in overrides):
        overrides = [f"parallel.replicate={world}", *overrides]
    if not by_features:
        return _open(source, raw, overrides, _Purpose(world))
    run = _open(source, raw, ["plugins.scores.enabled=true", *overrides], _Purpose(world, True))
    _check_teacher(run, source, " to compare with. Give --clips, or")
    return run


def open_for_teacher(source: str, overrides: Sequence[str]) -> Run:
    """As `open_source`, with the teacher too."""
    run = open_source(source, overrides=overrides)
    teacher_of(run)
    run.check()
    _check_teacher(run, source, ";")
    return run


def _check_teacher(run: Run, source: str, advice: str) -> None:
    teacher = Denoiser.find(run, "teacher")
    is_export = Path(source, EXPORT_RECIPE).expanduser().is_file()
    if is_export and teacher and not all(weight_keys(run, each.role) for each in teacher.experts):
        raise UsageError(
            f"{source} is an export, which holds no teacher{advice} "
            f"name one with --set plugins.{name_of_family(run)}.roles.teacher.model=MODEL"
        )


class _Purpose(NamedTuple):
    world: int = 1
    scores: bool = False

    def scoring_tables(self, tables: Mapping[str, Any]) -> dict[str, Any]:
        """The one observer that is kept, as it says how the videos are scored."""
        return {"scores": tables["scores"]} if self.scores and "scores" in tables else {}


def _open(source: str, raw: bool, overrides: Sequence[str], purpose: _Purpose) -> Run:
    path = Path(source).expanduser().resolve()
    if path.is_dir():
        trained = Trained.at(path, raw)
        if trained.checkpoint:
            return _from_checkpoint(trained, trained.checkpoint, overrides, purpose)
        return sampling_run(trained.tables, path, overrides, trained=trained, world=purpose.world)
    if path.suffix != ".toml" and source not in shipped_recipes():
        raise UsageError(f"'{source}' is no run folder, checkpoint, export or recipe")
    whole = load_recipe(source, overrides)
    settings, plugins = whole.validate(Settings, whole.values), load_plugins(whole)
    values: dict[str, Any] = {
        "run": settings.run.model_dump(include={"device", "threads"}, exclude_none=True),
        "precision": settings.precision.model_dump(),
        "plugins": {name: each.table for name, each in plugins.items() if each.kind == "model"},
    }
    values["plugins"] |= purpose.scoring_tables({n: each.table for n, each in plugins.items()})
    recipe = Recipe(whole.name)
    recipe.merge_stored(values, Path.cwd(), _own_keys(whole.provenance()))
    if purpose.world > 1:
        for assignment in (each for each in overrides if each.startswith("parallel")):
            recipe.override(assignment)
    return _run_of(recipe, purpose.world)


def model_tables(run: Run) -> dict[str, Any]:
    return {name: plugin.table for name, plugin in run.plugins.items() if plugin.kind == "model"}


def starting_point(run: Run) -> Run:
    """The student as `run` first loaded it, on the same ranks and in the same precision."""
    resolved, recipe = run.resolved_recipe(), Recipe(run.recipe.name)
    values = {table: resolved[table] for table in ("run", "parallel", "precision")}
    tables = model_tables(run)
    if stored := run.find(STORED_WEIGHTS):
        starts = {role.name: stored.start_of(run, role) for role in run.roles.values()}
        tables["stored_weights"] = stored_table(starts)
    recipe.classes = run.recipe.classes
    recipe.merge_stored(
        values | {"plugins": tables}, Path.cwd(), _own_keys(run.recipe.provenance())
    )
    return Run(recipe, training=False)


def sampling_run(
    tables: dict[str, Any],
    folder: Path,
    overrides: Sequence[str],
    trusted: bool = False,
    trained: Trained | None = None,
    world: int = 1,
) -> Run:
    """`trained` is where `tables` were stored, if they were."""
    recipe = Recipe(folder.name)
    if trained:
        values = {"precision": trained.precision, "plugins": tables}
        recipe.merge_stored(values, folder, _own_keys(trained.provenance))
    else:
        recipe.merge({"plugins": tables}, str(folder), folder)
    for assignment in overrides:
        recipe.override(assignment)
    if not trusted:
        refuse_stored_code(recipe, folder)
    return _run_of(recipe, world)


def _run_of(recipe: Recipe, world: int) -> Run:
    """With a `world` of 1 it stands alone, even within a job."""
    return Run(recipe, training=False, world=1 if world == 1 else None)


def _own_keys(provenance: dict[str, list[str]]) -> dict[str, list[str]]:
    """Without the old command line, which has had its effect on the starts already."""
    return {"own_keys": provenance.get("own_keys", [])}


def _from_checkpoint(
    trained: Trained, checkpoint: Checkpoint, overrides: Sequence[str], purpose: _Purpose
) -> Run:
    # A whole model is its own base too, so that an adapter named with --set lies over it.
    starts = dict(trained.starts)
    for name, start in trained.starts.items():
        if start.top and is_whole(start.top.path):
            starts[name] = replace(start, files=(start.top,))
    tables = trained.tables | {"stored_weights": stored_table(starts)}
    tables |= purpose.scoring_tables(checkpoint.state["recipe"]["plugins"])
    run = sampling_run(tables, trained.path, overrides, trained=trained, world=purpose.world)
    used = {
        name: starts[name].top
        for name, role in run.roles.items()
        if name in starts and starts[name].top in start_of(run, role).layers
    }
    checkpoint.verify(top.path.name for top in used.values() if top)
    run.note(f"{trained}: {', '.join(trained.descriptions[role] for role in used)}")
    for old, new in checkpoint.moved.items():
        run.note(f"{old} has moved with the run, to {new}")
    run.provide(CHECKPOINT, checkpoint)
    return run
