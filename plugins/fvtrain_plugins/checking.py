"""`fvtrain check`: validates a recipe, its data and its weights' shapes, with no GPU."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

from fvtrain import Download, Location, Recipe, Run, UsageError
from fvtrain.config.settings import Settings
from fvtrain.errors import listed
from fvtrain_plugins.api import Denoiser
from fvtrain_plugins.weights.loading import check_weights


def check_recipe(recipe: Recipe, world: int | None = None) -> dict[str, Any]:
    """Raise `UsageError` for a mistake, or return facts about the data, roles and plugins."""
    run = unchecked_run(recipe, world)
    run.check()
    if missing := check_files(run):
        repositories = listed(dict.fromkeys(download.repository for download in missing))
        run.note(f"the weights are not checked until `fvtrain fetch` has got {repositories}")
    names = {"roles": list(run.roles), "plugins": list(run.plugins)}
    return run.facts | names | {"ranks": run.ranks.world}


def check_files(run: Run) -> list[Download]:
    """Return the downloads that are not cached. If there are none, check the weights' shapes."""
    missing = [download for download in downloads_of(run) if not download.cached()]
    if not missing:
        check_weights(run, Denoiser.roles_of(run))
    return missing


def require_files(run: Run) -> None:
    """As `check_files`, for a job that is queued and so cannot download."""
    if missing := check_files(run):
        raise UsageError(
            f"the job cannot download {listed(map(str, missing))}; "
            "first run `fvtrain fetch` with this recipe"
        )


def unchecked_run(recipe: Recipe, world: int | None = None, directory: Path | None = None) -> Run:
    """Configure a copy of `recipe` on the CPU. By default `world` is the least that it allows."""
    recipe = deepcopy(recipe)
    layout = recipe.validate(Settings, recipe.values).parallel
    world = world or layout.replicate * (layout.shard or 1) * layout.sequence
    recipe.override("run.device=cpu")
    return Run(recipe, world=world, check=False, directory=directory)


def downloads_of(run: Run) -> list[Download]:
    """List every plugin's files on the Hub. `run` may be unchecked, as its data may be missing."""
    hooks = run.implementers("downloads")
    downloads: list[Download] = []
    for name, plugin in run.plugins.items():
        if name in hooks:
            downloads += cast(list[Download] | None, hooks[name]()) or []
        else:
            downloads += _hub_files(plugin.table)
    return list(dict.fromkeys(downloads))


def _hub_files(value: object) -> Iterator[Download]:
    if isinstance(value, dict):
        yield from _hub_files(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _hub_files(item)
    elif isinstance(value, str) and (download := Location(value).download):
        yield download
