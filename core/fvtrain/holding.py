"""A run keeps its own copy of what it stands on: other runs' checkpoints, and its plugins' files.

The copies of checkpoints are hard links where the file system allows, and so take no room.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fvtrain.checkpoint import CHECKSUMS, RESUMABLE, STATE, WEIGHT_FILES, Checkpoint
from fvtrain.folder import CONFIG
from fvtrain.outputs import make_folder, write_file, writing
from fvtrain.plugins import code_copy
from fvtrain.run import Run

BASES = "bases"


def hold_code(run: Run, folder: Path) -> None:
    for plugin in run.plugins.values():
        if plugin.code is not None:
            copy = code_copy(folder, plugin.table)
            make_folder(copy.parent)
            write_file(copy, plugin.code)


def hold_bases(run: Run, folder: Path) -> dict[str, str]:
    """Copy the weight files of checkpoints that `run` names. Returns the place of each copy."""
    named = [run.resolved_recipe(), *(role.base for role in run.roles.values())]
    held = {}
    for path in dict.fromkeys(paths_in(named)):
        if is_checkpoint(path.parent) and not path.is_relative_to(folder / BASES):
            checkpoint = Checkpoint(path.parent)
            if checkpoint.holds(path.name):
                held[str(path)] = f"{hold(checkpoint, [path.name], folder)}/{path.name}"
    return held


def hold_for_job(
    run: Run, folder: Path, *, follow_runs: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """For a job that starts later: the resolved recipe with copies in it, and their places.

    With `follow_runs`, a run folder stands for the checkpoint that is its newest by then.
    """
    hold_code(run, folder)
    if run.resuming:
        return run.resolved_recipe(), {}
    held = hold_bases(run, folder)
    for path in paths_in(run.resolved_recipe()):
        is_run = os.path.isfile(path / CONFIG) and Checkpoint.all_in(path)  # noqa: PTH113
        if is_checkpoint(path) or (is_run and not follow_runs):
            checkpoint = Checkpoint.at(path)
            whole = [name for name in checkpoint.checksums if not name.startswith(f"{RESUMABLE}/")]
            held[str(path)] = hold(checkpoint, [*whole, *checkpoint.in_shards], folder)
    copies = {path: str(folder / place) for path, place in held.items()}
    return _replaced(run.resolved_recipe(), copies), held


def _replaced(value: Any, copies: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, copies) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, copies) for item in value]
    return copies.get(value, value)


def hold(checkpoint: Checkpoint, names: list[str], folder: Path) -> str:
    """Copy a checkpoint with the weight files `names` alone. Returns its place in `folder`."""
    place = f"{BASES}/{checkpoint.path.name}-{checkpoint.checksums[STATE][:12]}"
    records = [name for name in (WEIGHT_FILES, STATE) if name in checkpoint.checksums]
    for name in [CHECKSUMS, *records, *checkpoint.files_of(names)]:
        source, copy = checkpoint.path / name, folder / place / name
        if name == CHECKSUMS or not copy.exists():  # `consolidate` may have added to those
            _link_or_copy(source.resolve(), copy)
    return place


def paths_in(value: Any) -> Iterator[Path]:
    """The absolute paths among nested tables and lists."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from paths_in(item)
    elif isinstance(value, str) and value.startswith("/"):
        yield Path(value)


def is_checkpoint(folder: Path) -> bool:
    # Not pathlib, which raises for a long prompt that happens to start with a slash.
    return all(os.path.isfile(folder / name) for name in (STATE, CHECKSUMS))  # noqa: PTH113


def _link_or_copy(source: Path, copy: Path) -> None:
    make_folder(copy.parent)
    with writing(copy) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:  # on another disk, or another user's
            shutil.copyfile(source, draft)
