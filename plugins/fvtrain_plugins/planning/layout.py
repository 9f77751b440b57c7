"""Fits a recipe's parallel layout and batch to a number of GPUs."""

import math
from copy import deepcopy

from fvtrain import Recipe
from fvtrain.config.settings import Settings


def with_overrides(recipe: Recipe, overrides: list[str]) -> Recipe:
    recipe = deepcopy(recipe)
    for assignment in overrides:
        recipe.override(assignment)
    return recipe


def layout_overrides(recipe: Recipe, gpus: int) -> list[str]:
    """Return the smallest change of layout and batch with which the recipe runs on `gpus` ranks."""
    settings = recipe.validate(Settings, recipe.values)
    layout, run = settings.parallel, settings.run
    sequence = math.gcd(layout.sequence, gpus)
    data_ranks = gpus // sequence
    shard = data_ranks // math.gcd(layout.replicate, data_ranks)
    if layout.shard and layout.replicate > 1:
        shard = max(n for n in range(1, layout.shard + 1) if data_ranks % n == 0)
    elif layout.replicate == 1:
        shard = data_ranks
    unit = data_ranks * (run.micro_batch or 1)
    old_and_new = {
        "parallel.replicate": (layout.replicate, data_ranks // shard),
        "parallel.shard": (layout.shard or shard, shard),
        "parallel.sequence": (layout.sequence, sequence),
        "run.global_batch": (run.global_batch, math.ceil(run.global_batch / unit) * unit),
    }
    return [f"{key}={new}" for key, (old, new) in old_and_new.items() if new != old]


def fit_layout(recipe: Recipe, gpus: int) -> list[str]:
    """Apply and return `layout_overrides`, except for keys that the command line sets."""
    fixed_keys = {".".join(key) for key in recipe.overridden()}
    overrides = layout_overrides(recipe, gpus)
    changes = [change for change in overrides if change.split("=")[0] not in fixed_keys]
    for change in changes:
        recipe.override(change)
    return changes
