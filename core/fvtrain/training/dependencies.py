"""Copies what a run depends on into its folder: other runs' checkpoints, and its plugins' files.

The copies of checkpoints are hard links where the file system allows, and so take no room.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

from fvtrain.formats.checkpoint import BASES, CHECKSUMS, RESUMABLE, STATE, WEIGHT_FILES, Checkpoint
from fvtrain.plugins.loading import code_copy, plugin_file_keys
from fvtrain.run import Run
from fvtrain.system.outputs import make_folder, write_file, writing
from fvtrain.training.folder import CONFIG


def copy_dependencies(run: Run) -> None:
    """Copy the plugin files and checkpoint weights that `run` names. Call it on all ranks."""
    run.ranks.on_main(lambda: _copy_code(run, run.directory))
    tables = [run.resolved_recipe(), *(role.base for role in run.roles.values())]
    run.held |= run.ranks.on_main(lambda: _copy_weight_files(tables, run.directory))


def _copy_code(run: Run, folder: Path) -> None:
    for plugin in run.plugins.values():
        if plugin.code is not None:
            copy = code_copy(folder, plugin.table)
            make_folder(copy.parent)
            write_file(copy, plugin.code)


def copy_for_job(run: Run, folder: Path, *, waits: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Copy a queued job's dependencies. Returns the recipe that names the copies, and their paths.

    A job that `waits` for another must read that job's output, so only its plugin files are copied.
    """
    _copy_code(run, folder)
    resolved = run.resolved_recipe()
    if waits or run.resuming:
        return {"plugins": plugin_file_keys(resolved)}, {}
    places = _copy_weight_files(resolved, folder)
    for path in _paths_in(resolved):
        is_run = os.path.isfile(path / CONFIG) and Checkpoint.all_in(path)  # noqa: PTH113
        if is_run or _is_checkpoint(path):
            checkpoint = Checkpoint.at(path)
            whole = [name for name in checkpoint.checksums if not name.startswith(f"{RESUMABLE}/")]
            places[str(path)] = _copy_checkpoint(
                checkpoint, [*whole, *checkpoint.in_shards], folder
            )
            _copy_weight_files(checkpoint.state.get("bases"), folder)
    copies = {path: str(folder / place) for path, place in places.items()}
    return tree_map_only(str, lambda text: copies.get(text, text), resolved), places


def _copy_weight_files(tables: Any, folder: Path) -> dict[str, str]:
    """Copy the checkpoint files that nested tables name. Returns each copy's path in `folder`."""
    places = {}
    for path in dict.fromkeys(_paths_in(tables)):
        if _is_checkpoint(path.parent) and not path.is_relative_to(folder / BASES):
            checkpoint = Checkpoint(path.parent)
            if checkpoint.has_files_of(path.name):
                place = _copy_checkpoint(checkpoint, [path.name], folder)
                places[str(path)] = f"{place}/{path.name}"
    return places


def _copy_checkpoint(checkpoint: Checkpoint, names: list[str], folder: Path) -> str:
    """Copy a checkpoint with only the weight files `names`. Returns its path in `folder`."""
    suffix = f"-{checkpoint.checksums[STATE][:12]}"
    place = f"{BASES}/{checkpoint.path.name.removesuffix(suffix)}{suffix}"
    present = checkpoint.files_of(filter(checkpoint.has_files_of, [WEIGHT_FILES, STATE, *names]))
    for name in [CHECKSUMS, *present]:
        source, copy = checkpoint.path / name, folder / place / name
        if name == CHECKSUMS or not copy.exists():  # `consolidate` may have added checksums
            _link_or_copy(source.resolve(), copy)
    return place


def _paths_in(tables: Any) -> list[Path]:
    """The absolute paths among nested tables and lists."""
    texts = (value for value in tree_leaves(tables) if isinstance(value, str))
    return [Path(text) for text in texts if text.startswith("/")]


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
