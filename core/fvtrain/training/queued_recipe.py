"""The copy of a recipe that a queued job reads, so that it trains what was submitted."""

import json
from collections.abc import Sequence
from copy import deepcopy
from hashlib import sha256
from pathlib import Path
from typing import Any

from fvtrain.config.hub import Commits
from fvtrain.config.recipe import Recipe, load_recipe
from fvtrain.errors import UsageError
from fvtrain.plugins.loading import original_plugin_file, plugin_file_keys
from fvtrain.system.outputs import make_folder, refuse_foreign, writing

SUFFIX, VERSION = ".job.json", 1


def write_job(recipe: Recipe, resolved: dict[str, Any], folder: Path, into: Path) -> Path:
    """Write the job's file in `into`. `resolved` is the checked recipe; `folder` is the run's."""
    recipe = deepcopy(recipe)
    _pin_paths(recipe.values, resolved)
    code = plugin_file_keys(resolved)
    fields = vars(recipe) | {
        "origins": [[key, source, str(base)] for key, (source, base) in recipe.origins.items()],
        "shipped_sources": sorted(recipe.shipped_sources),
        "stored_sources": sorted(recipe.stored_sources),
    }
    job = {"format_version": VERSION, "folder": str(folder), "code": code, "recipe": fields}
    text = json.dumps(job, indent=1, default=str)
    path = make_folder(into) / f"{sha256(text.encode()).hexdigest()[:12]}{SUFFIX}"
    refuse_foreign(path, lambda path: path.read_bytes() == text.encode(), "a copy of this job")
    with writing(path) as draft:
        draft.touch(0o600)  # a recipe may hold a secret
        draft.write_text(text)
    return path


def open_recipe(source: str, overrides: Sequence[str], overlays: Sequence[str]) -> Recipe:
    """Load a recipe, or a job's file that `write_job` wrote."""
    if not source.endswith(SUFFIX):
        return load_recipe(source, overrides, overlays)
    if overlays:
        raise UsageError(f"{source} is a submitted job, which takes no --overlay")
    try:
        recipe = _read(json.loads(Path(source).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read the submitted job {source}: {error}") from None
    for assignment in overrides:
        recipe.override(assignment)
    return recipe


def _read(job: dict[str, Any]) -> Recipe:
    if job["format_version"] > VERSION:
        raise ValueError("it needs a newer fvtrain")
    recipe, fields = Recipe(**job["recipe"]), job["recipe"]
    recipe.origins = {tuple(key): (source, Path(base)) for key, source, base in fields["origins"]}
    recipe.shipped_sources = set(fields["shipped_sources"])
    recipe.stored_sources = set(fields["stored_sources"])
    recipe.commits = Commits(fields["commits"])
    recipe.unset_keys = [tuple(key) for key in fields["unset_keys"]]
    folder = Path(job["folder"])
    for name, table in job["code"].items():
        recipe.values["plugins"][name]["plugin_file"] = original_plugin_file(folder, table)
    return recipe


def _pin_paths(values: dict[str, Any], resolved: dict[str, Any]) -> None:
    """Take the resolved paths, as a link such as `latest` may move before the job starts."""
    for key, value in values.items():
        resolved_value = resolved.get(key)
        if isinstance(value, dict) and isinstance(resolved_value, dict):
            _pin_paths(value, resolved_value)
        elif type(value) is type(resolved_value) and _is_path(resolved_value):
            values[key] = resolved_value


def _is_path(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_path, value))
    return isinstance(value, str) and value.startswith("/")
