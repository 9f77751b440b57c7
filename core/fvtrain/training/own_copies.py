"""A run keeps its own copy of what it stands on: other runs' checkpoints, and its plugins' files.

The copies of checkpoints are hard links where the file system allows, and so take no room.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fvtrain.config.recipe import replaced
from fvtrain.formats.checkpoint import BASES, CHECKSUMS, RESUMABLE, STATE, WEIGHT_FILES, Checkpoint
from fvtrain.plugins.loading import code_copy
from fvtrain.run import Run
from fvtrain.system.outputs import make_folder, write_file, writing
from fvtrain.training.folder import CONFIG


def copy_dependencies(run: Run) -> None:
    """Copy the plugin files and checkpoint weights that `run` names. Call it on all ranks."""
    run.ranks.on_main(lambda: _copy_code(run, run.directory))
    tables = [run.resolved_recipe(), *(role.base for role in run.roles.values())]
    run.held |= run.ranks.on_main(lambda: _hold_files(tables, run.directory))


def _copy_code(run: Run, folder: Path) -> None:
    for plugin in run.plugins.values():
        if plugin.code is not None:
            copy = code_copy(folder, plugin.table)
            make_folder(copy.parent)
            write_file(copy, plugin.code)


def hold_for_job(run: Run, folder: Path, *, waits: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """For a job that starts later: the resolved recipe with copies in it, and their places.

    One that `waits` for another job is to read what that leaves, so only its plugins are fixed.
    """
    _copy_code(run, folder)
    resolved = run.resolved_recipe()
    if waits or run.resuming:
        plugins = {name: each.table for name, each in run.plugins.items() if each.code is not None}
        keys = ("plugin_file", "plugin_sha256")
        return {"plugins": {n: {key: t[key] for key in keys} for n, t in plugins.items()}}, {}
    held = _hold_files(resolved, folder)
    for path in _paths_in(resolved):
        is_run = os.path.isfile(path / CONFIG) and Checkpoint.all_in(path)  # noqa: PTH113
        if is_run or _is_checkpoint(path):
            checkpoint = Checkpoint.at(path)
            whole = [name for name in checkpoint.checksums if not name.startswith(f"{RESUMABLE}/")]
            held[str(path)] = _hold(checkpoint, [*whole, *checkpoint.in_shards], folder)
            _hold_files(checkpoint.state.get("bases"), folder)
    copies = {path: str(folder / place) for path, place in held.items()}
    return replaced(resolved, copies), held


def _hold_files(named: Any, folder: Path) -> dict[str, str]:
    held = {}
    for path in dict.fromkeys(_paths_in(named)):
        if _is_checkpoint(path.parent) and not path.is_relative_to(folder / BASES):
            checkpoint = Checkpoint(path.parent)
            if checkpoint.has_files_of(path.name):
                held[str(path)] = f"{_hold(checkpoint, [path.name], folder)}/{path.name}"
    return held


def _hold(checkpoint: Checkpoint, names: list[str], folder: Path) -> str:
    """Copy a checkpoint with the weight files `names` alone. Returns its place in `folder`."""
    mark = f"-{checkpoint.checksums[STATE][:12]}"
    place = f"{BASES}/{checkpoint.path.name.removesuffix(mark)}{mark}"
    present = checkpoint.files_of(filter(checkpoint.has_files_of, [WEIGHT_FILES, STATE, *names]))
    for name in [CHECKSUMS, *present]:
        source, copy = checkpoint.path / name, folder / place / name
        if name == CHECKSUMS or not copy.exists():  # `consolidate` may have added to those
            _link_or_copy(source.resolve(), copy)
    return place


def _paths_in(value: Any) -> Iterator[Path]:
    """The absolute paths among nested tables and lists."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and value.startswith("/"):
        yield Path(value)


def _is_checkpoint(folder: Path) -> bool:
    # Not pathlib, which raises for a long prompt that happens to start with a slash.
    return all(os.path.isfile(folder / name) for name in (STATE, CHECKSUMS))  # noqa: PTH113


def _link_or_copy(source: Path, copy: Path) -> None:
    make_folder(copy.parent)
    with writing(copy) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:  # on another disk, or another user's
            shutil.copyfile(source, draft)
