"""Compares a run's recipe and data with those that a checkpoint was made with."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from fvtrain.config.recipe import Key, walk
from fvtrain.config.settings import FREE_KEYS
from fvtrain.formats.checkpoint import Checkpoint
from fvtrain.plugins.loading import file_and_class
from fvtrain.run import Run

ABSENT = object()
_CHECKPOINT = re.compile(r"/checkpoint_(final|step_\d+)(?=/|$)")


class Difference(NamedTuple):
    key: Key
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"  {'.'.join(self.key)}: {_shown(self.old)} -> {_shown(self.new)}"


def _shown(value: Any) -> Any:
    if value is ABSENT:
        return "absent"
    return "selected" if isinstance(value, dict) else value


def observers_of(run: Run, saved: dict[str, Any]) -> set[str]:
    """The observer plugins of the run and of the saved run. They may come, go or change."""
    before = {name for name, kind in saved["plugin_kinds"].items() if kind == "observer"}
    now = {name for name, plugin in run.plugins.items() if plugin.kind == "observer"}
    return before | now


def differences(run: Run, saved: dict[str, Any], with_free: bool = False) -> list[Difference]:
    """How the recipe and data differ from the saved run's, each table before its keys.

    Keys that cannot alter the result are left out, unless `with_free`.
    """
    free = [] if with_free else _free_keys(run, saved)
    old = dict(walk(saved["recipe"] | {"data": saved["facts"]}))
    new = dict(walk(run.resolved_recipe() | {"data": run.facts}))
    # A key that the saved recipe lacks, left at its default, comes from a later release.
    keys = old.keys() | (new.keys() & run.recipe.origins.keys())
    compared = (Difference(key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in sorted(keys))
    return [
        difference
        for difference in compared
        if _comparable(difference.old) != _comparable(difference.new)
        and not _is_same_lost_file(difference.old, difference.new)
        and not any(fnmatchcase(".".join(difference.key), glob) for glob in free)
    ]


def copied_paths(run: Run, checkpoint: Checkpoint, allow_changes: bool) -> list[Difference]:
    """The keys where the recipe names another run's weights, and the checkpoint the run's copy."""
    places = checkpoint.state["held"]
    written = dict(walk(run.recipe.values))

    def is_copy(old: Any, new: Any, key: Key) -> bool:
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return all(a == b or is_copy(a, b, key) for a, b in zip(old, new, strict=True))
        if not (isinstance(old, str) and isinstance(new, str)):
            return False
        originals = [original for original, place in places.items() if old.endswith(f"/{place}")]
        if "latest" in str(written.get(key)):  # the link has moved on, or is gone
            originals, new = [*map(_as_latest, originals)], _as_latest(new)
        return any(original.endswith(f"/{new.removeprefix('/')}") for original in originals)

    changed = differences(run, checkpoint.state, with_free=True) if places else []
    return [
        difference
        for difference in changed
        if is_copy(difference.old, difference.new, difference.key)
        and not (allow_changes and _folders_exist(difference.new))
    ]


def _as_latest(path: str) -> str:
    return _CHECKPOINT.sub("/latest", path)


def _folders_exist(paths: str | list[str]) -> bool:
    return all(
        Path(path).parent.exists() for path in ([paths] if isinstance(paths, str) else paths)
    )


def _comparable(value: Any) -> Any:
    return None if value is ABSENT else _shown(value)


def _is_same_lost_file(old: Any, new: Any) -> bool:
    """Whether both paths name one deleted file. Without it, a path may resolve differently.

    If the run still needs the file, loading it or checking its fingerprint will fail.
    """
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(a == b or _is_same_lost_file(a, b) for a, b in zip(old, new, strict=True))
    if not (isinstance(old, str) and isinstance(new, str) and old.startswith("/")):
        return False
    before, now = _as_latest(old), _as_latest(new)
    return before.endswith(f"/{now.removeprefix('/')}") and not os.path.exists(old)  # noqa: PTH110


def _free_keys(run: Run, saved: dict[str, Any]) -> list[str]:
    free = list(FREE_KEYS)
    for name in observers_of(run, saved):
        free += [f"plugins.{name}", f"plugins.{name}.*"]
    for name, plugin in run.plugins.items():
        free += [f"plugins.{name}.{glob}" for glob in getattr(plugin.instance, "free_keys", ())]
        if _is_same_class(saved["recipe"]["plugins"].get(name, {}), plugin.table):
            free.append(f"plugins.{name}.plugin_file")
    schedules = [role.options for role in run.roles.values() if role.trainable]
    if all(options.schedule == "constant" or options.schedule_updates for options in schedules):
        free.append("run.steps")
    return free


def _is_same_class(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether two plugin files name the same class. Their checksums count, not their paths."""
    if "plugin_sha256" not in old or "plugin_sha256" not in new:
        return False
    return file_and_class(old["plugin_file"])[1] == file_and_class(new["plugin_file"])[1]
