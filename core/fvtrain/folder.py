"""The run folder: who may write to it, and the record of what ran there."""

import fcntl
import json
import platform
from contextlib import ExitStack
from importlib.metadata import entry_points, version
from typing import Any

from fvtrain.checkpoint import FORMAT_VERSION, Checkpoint
from fvtrain.errors import RunError, UsageError
from fvtrain.roles import Role
from fvtrain.run import Run

CONFIG = "train_config.json"
RESULT_TABLES = ("run", "precision", "roles", "plugins")


def claim(run: Run, resume: bool | None, held: ExitStack) -> bool:
    """Lock the folder for as long as `held` lasts. True if the run goes on from a checkpoint."""
    folder = run.directory
    if resume and not Checkpoint.all_in(folder):
        raise UsageError(f"nothing to resume: {folder} holds no complete checkpoint")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = held.enter_context((folder / ".lock").open("a"))
    except OSError as error:
        raise UsageError(f"cannot write to the run folder {folder}: {error}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"another run is using {folder}") from None
    except OSError as error:
        run.note(f"{folder} cannot be locked ({error}): a second run there would go unnoticed")
    if resume is not False and Checkpoint.all_in(folder):
        return True
    refuse_used_folder(run)
    return False


def refuse_used_folder(run: Run) -> None:
    """For a run that starts afresh."""
    folder = run.directory
    if Checkpoint.all_in(folder):
        raise UsageError(f"{folder} already holds a run; pass --resume, or another --output")
    if (folder / CONFIG).exists() and not _can_start_over(run):
        raise UsageError(
            f"{folder} already holds a run, which has no checkpoint; remove it, or pass another "
            "--output"
        )


def _can_start_over(run: Run) -> bool:
    """The same run, killed before its first checkpoint, will only write the same again."""
    try:
        recipe = json.loads((run.directory / CONFIG).read_bytes())["recipe"]
        saves = recipe["checkpoint"]["enabled"] and run.settings.checkpoint.enabled
        recipe["run"]["device"] = run.settings.run.device
    except (ValueError, KeyError):
        return False
    now = run.resolved_recipe()
    return saves and all(recipe.get(table) == now[table] for table in RESULT_TABLES)


def write_config(run: Run) -> None:
    config: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "recipe": run.resolved_recipe(),
        "versions": _versions(run),
        "world_size": run.ranks.world,
        "parameter_groups": {
            role.name: _parameter_groups(role) for role in run.roles.values() if role.trainable
        },
    }
    draft = run.directory / f".{CONFIG}"
    try:
        draft.write_text(json.dumps(config, indent=1))
        draft.replace(run.directory / CONFIG)
    except OSError as error:
        raise RunError(f"could not write {run.directory / CONFIG}: {error.strerror}") from error


def _versions(run: Run) -> dict[str, str]:
    packages = {"fvtrain", "torch"}
    for entry in entry_points(group="fvtrain.plugins"):
        if entry.name in run.plugins and entry.dist:
            packages.add(entry.dist.name)
    installed = {package: version(package) for package in sorted(packages)}
    return {"python": platform.python_version(), **installed}


def _parameter_groups(role: Role) -> dict[str, Any]:
    return {
        group["name"]: {
            "lr": group["peak_lr"],
            "weight_decay": group["weight_decay"],
            "parameters": sum(parameter.numel() for parameter in group["params"]),
        }
        for group in role.optimizer.param_groups
    }
