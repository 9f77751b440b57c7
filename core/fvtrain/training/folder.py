"""The run folder: who may write to it, and the record of what ran there."""

import json
import platform
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_map_only

from fvtrain.config.settings import Resume
from fvtrain.errors import UsageError, listed
from fvtrain.formats import rotation
from fvtrain.formats.checkpoint import FINAL, FORMAT_VERSION, Checkpoint
from fvtrain.formats.migrations import migrate_config
from fvtrain.roles.role import Role
from fvtrain.run import Run
from fvtrain.system.installed import entry_points
from fvtrain.system.outputs import claimed, write_file

CONFIG = "train_config.json"
RESULT_TABLES = ("run", "precision", "roles", "plugins")


def claim(run: Run, resume: Resume, stack: ExitStack) -> bool:
    """Lock the folder until `stack` closes. True if the run resumes from a checkpoint."""
    folder = run.directory
    if resume is True and not Checkpoint.all_in(folder):
        raise UsageError(f"nothing to resume: {folder} holds no complete checkpoint")
    stack.enter_context(claimed(folder))
    if resume is not False and Checkpoint.all_in(folder):
        rotation.check_latest(folder)
        return True
    refuse_used_folder(run)
    return False


def check_stop(run: Run, stop_after: int | None) -> None:
    if stop_after is not None and not run.settings.checkpoint.enabled:
        raise UsageError("--stop-after saves a checkpoint, but checkpoint.enabled is false")


def refuse_used_folder(run: Run) -> None:
    """Refuse to start a new run in a folder that holds files which it would replace."""
    folder = run.directory
    if Checkpoint.all_in(folder):
        raise UsageError(f"{folder} already holds a run; pass --resume, or another --output")
    names = [rotation.LATEST, FINAL]
    if not (folder / CONFIG).exists():
        names += ["weights_step_*", *(n for plugin in run.plugins.values() for n in plugin.writes)]
    elif not _can_start_over(run):
        raise UsageError(
            f"{folder} already holds a run, which has no checkpoint; remove it, or pass another "
            "--output"
        )
    taken = [str(path.relative_to(folder)) for name in names for path in _matches(folder, name)]
    if taken:
        raise UsageError(
            f"{folder} holds {listed(taken)}, which this run would replace; pass another --output"
        )


def _matches(folder: Path, pattern: str) -> list[Path]:
    # `glob` skips a dangling link.
    return [folder / pattern] if (folder / pattern).is_symlink() else sorted(folder.glob(pattern))


def _can_start_over(run: Run) -> bool:
    """Whether the folder holds this same run, killed before its first checkpoint."""
    try:
        config = migrate_config(json.loads((run.directory / CONFIG).read_bytes()))
        before = _without_copies(config["recipe"], config["held"], run.directory)
        saves = before["checkpoint"]["enabled"] and run.settings.checkpoint.enabled
        before["run"]["device"] = run.settings.run.device
    except (OSError, ValueError, KeyError, TypeError):
        return False
    now = _without_copies(run.resolved_recipe(), run.held, run.directory)
    return saves and all(before.get(table) == now[table] for table in RESULT_TABLES)


def _without_copies(recipe: dict[str, Any], held: dict[str, str], folder: Path) -> dict[str, Any]:
    """The recipe with the original files in place of the copies that a queued job names."""
    originals = {str(folder / place): path for path, place in held.items()}
    original: dict[str, Any] = tree_map_only(str, lambda text: originals.get(text, text), recipe)
    for table in original["plugins"].values():
        if "plugin_sha256" in table:
            table["plugin_file"] = Path(table["plugin_file"]).name
    return original


def write_config(run: Run) -> None:
    config: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "recipe": run.resolved_recipe(),
        "held": run.recipe.held,
        "plugin_kinds": {name: plugin.kind for name, plugin in run.plugins.items()},
        "versions": _versions(run),
        "world_size": run.ranks.world,
        "parameter_groups": {
            role.name: _parameter_groups(role) for role in run.roles.values() if role.trainable
        },
    }
    write_file(run.directory / CONFIG, json.dumps(config, indent=1))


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
