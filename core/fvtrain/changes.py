"""Compares a run's recipe and data with those that a checkpoint was made with."""

from fnmatch import fnmatchcase
from typing import Any

from fvtrain.recipe import walk
from fvtrain.run import Run

# Keys that change how a run is carried out, but not what it computes.
FREE_KEYS = (
    *("checkpoint.*", "parallel.*", "roles.*.offload", "roles.*.recompute_every"),
    *("roles.*.keep_attention", "roles.*.compile"),
    *("run.device", "run.gc_every", "run.log_every", "run.micro_batch", "run.skip_nonfinite"),
)


def observers_of(run: Run, saved: dict[str, Any]) -> set[str]:
    """The plugins, on either side, that may come, go or change."""
    kinds = [*saved["plugin_kinds"].items(), *((n, p.kind) for n, p in run.plugins.items())]
    return {name for name, kind in kinds if kind == "observer"}


def changes(run: Run, saved: dict[str, Any]) -> list[str]:
    """How the recipe and data differ from the saved run's, where that would alter the result."""
    observers = observers_of(run, saved)
    free = [*FREE_KEYS, *(f"plugins.{name}{rest}" for name in observers for rest in ("", ".*"))]
    schedules = [role.options for role in run.roles.values() if role.trainable]
    if all(options.schedule == "constant" or options.schedule_updates for options in schedules):
        free.append("run.steps")
    old, new = (
        {
            ".".join(key): "selected" if isinstance(value, dict) else value
            for key, value in walk(side)
        }
        for side in (
            saved["recipe"] | {"data": saved["facts"]},
            run.resolved_recipe() | {"data": run.facts},
        )
    )
    # A key that the saved recipe lacks, left at its default, comes from a later release.
    written = {".".join(key) for key in run.recipe.origins}
    return [
        f"  {key}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}"
        for key in sorted(old.keys() | (new.keys() & written))
        if old.get(key) != new.get(key) and not any(fnmatchcase(key, glob) for glob in free)
    ]
