"""The public API of the kernel. Names that need torch are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fvtrain.errors import RunError, UsageError, suggest
from fvtrain.hooks import hookimpl
from fvtrain.plugins import load_plugins
from fvtrain.recipe import Location, Recipe, load_recipe, shipped_recipes
from fvtrain.settings import Options

if TYPE_CHECKING:
    from fvtrain.batch import Batch
    from fvtrain.checkpoint import Checkpoint, save_weights
    from fvtrain.loop import train
    from fvtrain.placement import Blueprint
    from fvtrain.randomness import Random
    from fvtrain.ranks import Ranks, local
    from fvtrain.recompute import keeping_attention
    from fvtrain.roles import Role
    from fvtrain.run import Run
    from fvtrain.step import train_step

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Blueprint",
    "Checkpoint",
    "Location",
    "Options",
    "Random",
    "Ranks",
    "Recipe",
    "Role",
    "Run",
    "RunError",
    "UsageError",
    "hookimpl",
    "keeping_attention",
    "load_plugins",
    "load_recipe",
    "local",
    "save_weights",
    "shipped_recipes",
    "suggest",
    "train",
    "train_step",
]

_HOMES = {
    "Batch": "batch",
    "Blueprint": "placement",
    "Checkpoint": "checkpoint",
    "Random": "randomness",
    "Ranks": "ranks",
    "Role": "roles",
    "Run": "run",
    "keeping_attention": "recompute",
    "local": "ranks",
    "save_weights": "checkpoint",
    "train": "loop",
    "train_step": "step",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fvtrain' has no attribute {name!r}")
    return getattr(import_module(f"fvtrain.{_HOMES[name]}"), name)
