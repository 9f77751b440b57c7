"""Names, links and deletes a run's checkpoints. It deletes only what the run wrote."""

import json
import uuid
from collections.abc import Collection
from pathlib import Path

from fvtrain.errors import UsageError
from fvtrain.formats.checkpoint import CHECKSUMS, STATE, Checkpoint
from fvtrain.system import leases
from fvtrain.system.outputs import flushed, remove

LATEST = "latest"


def rotate(folder: Path, keep: int, kept_steps: Collection[int]) -> None:
    """Delete old checkpoints, except those that are being read, are links or have added files."""
    kept = {f"checkpoint_step_{step:05d}" for step in kept_steps}
    rotating = [path for path in Checkpoint.all_in(folder) if path.name not in kept]
    for old in rotating[: -max(1, keep)]:
        if _is_untouched(old):
            with leases.unless_leased(old / STATE) as is_free:
                if is_free:
                    remove(old)


def move_aside(target: Path) -> None:
    """Free the name `target`, if an earlier attempt has already saved that step."""
    if _is_untouched(target):
        remove(target)
    elif target.exists() or target.is_symlink():
        target.rename(target.with_name(f"earlier_{target.name}_{uuid.uuid4().hex[:4]}"))


def rename_newest(folder: Path, name: str) -> None:
    """Mark the newest checkpoint as final, or unmark it when a finished run is extended."""
    check_latest(folder)
    Checkpoint.all_in(folder)[-1].rename(folder / name)
    point_latest(folder)


def point_latest(folder: Path) -> None:
    link, latest = folder / f".{LATEST}", folder / LATEST
    check_latest(folder)
    remove(link)
    if not latest.is_symlink():
        remove(latest)
    link.symlink_to(Checkpoint.all_in(folder)[-1].name)
    link.replace(latest)
    flushed(folder)


def check_latest(folder: Path) -> None:
    """Refuse a `latest` that is neither a link nor a duplicate made by copying the run."""
    latest = folder / LATEST
    is_emptied = latest.is_dir() and not any(latest.iterdir())  # by zip
    if latest.is_symlink() or not latest.exists() or is_emptied:
        return
    if not (_is_untouched(latest) and _files(latest) in map(_files, Checkpoint.all_in(folder))):
        raise UsageError(f"{latest} is not this run's link to its newest checkpoint; move it away")


def _is_untouched(path: Path) -> bool:
    """Whether `path` is a real checkpoint folder, to which the user has added nothing."""
    saved = {Path(name).parts[0] for name in _files(path)}
    if path.is_symlink() or not saved:
        return False
    return all(file.name in {*saved, CHECKSUMS} or file.name[0] == "." for file in path.iterdir())


def _files(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads((path / CHECKSUMS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
