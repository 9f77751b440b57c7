"""The public API of the kernel. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fvtrain.arguments import add_nproc, add_overrides, add_recipe, at_most, positive
    from fvtrain.batch import Batch
    from fvtrain.checkpoint import Checkpoint, save_weights
    from fvtrain.devices import host_peak_bytes, refuse_idle_gpus
    from fvtrain.errors import RunError, UsageError, listed, suggest
    from fvtrain.fingerprints import fingerprint
    from fvtrain.folder import check_stop, refuse_used_folder
    from fvtrain.holding import hold_for_job
    from fvtrain.hooks import hookimpl
    from fvtrain.host import Host
    from fvtrain.hub import Commits, Download
    from fvtrain.lazy import LazyTensor
    from fvtrain.locations import Location
    from fvtrain.loop import is_finished, train
    from fvtrain.mapped_files import note_file_offset, prefetch, read_rows
    from fvtrain.options import Options
    from fvtrain.outputs import (
        append_file,
        claimed,
        make_folder,
        refuse_foreign,
        write_file,
        writing,
        writing_folder,
        writing_new,
    )
    from fvtrain.placement import Blueprint, check_fit, compute_dtype, named_tensors
    from fvtrain.plugin_hooks import Hook
    from fvtrain.plugins import load_plugins
    from fvtrain.queued import open_recipe, write_job
    from fvtrain.randomness import Random
    from fvtrain.ranks import Ranks, local
    from fvtrain.recipe import Recipe, load_recipe, shipped_recipes, walk
    from fvtrain.recompute import keeping_attention
    from fvtrain.resume import newest_checkpoint
    from fvtrain.roles import Phase, Role
    from fvtrain.run import Run
    from fvtrain.services import Service
    from fvtrain.settings import RoleOptions, Settings
    from fvtrain.signals import (
        STOP_SIGNALS,
        deferring_stop_signals,
        handling_stop_signals,
        hold_stop_signals,
    )
    from fvtrain.step import train_step
    from fvtrain.stored_recipe import recipe_of_run, refuse_stored_code, resumed
    from fvtrain.tensor_files import write_tensors, write_values
    from fvtrain.text_files import read_text_file, with_plain_spaces
    from fvtrain.threads import using_threads

__version__ = "0.2.0"
__all__ = [
    "STOP_SIGNALS",
    "Batch",
    "Blueprint",
    "Checkpoint",
    "Commits",
    "Download",
    "Hook",
    "Host",
    "LazyTensor",
    "Location",
    "Options",
    "Phase",
    "Random",
    "Ranks",
    "Recipe",
    "Role",
    "RoleOptions",
    "Run",
    "RunError",
    "Service",
    "Settings",
    "UsageError",
    "add_nproc",
    "add_overrides",
    "add_recipe",
    "append_file",
    "at_most",
    "check_fit",
    "check_stop",
    "claimed",
    "compute_dtype",
    "deferring_stop_signals",
    "fingerprint",
    "handling_stop_signals",
    "hold_for_job",
    "hold_stop_signals",
    "hookimpl",
    "host_peak_bytes",
    "is_finished",
    "keeping_attention",
    "listed",
    "load_plugins",
    "load_recipe",
    "local",
    "make_folder",
    "named_tensors",
    "newest_checkpoint",
    "note_file_offset",
    "open_recipe",
    "positive",
    "prefetch",
    "read_rows",
    "read_text_file",
    "recipe_of_run",
    "refuse_foreign",
    "refuse_idle_gpus",
    "refuse_stored_code",
    "refuse_used_folder",
    "resumed",
    "save_weights",
    "shipped_recipes",
    "suggest",
    "train",
    "train_step",
    "using_threads",
    "walk",
    "with_plain_spaces",
    "write_file",
    "write_job",
    "write_tensors",
    "write_values",
    "writing",
    "writing_folder",
    "writing_new",
]

_HOMES = {
    "arguments": ("add_nproc", "add_overrides", "add_recipe", "at_most", "positive"),
    "batch": ("Batch",),
    "checkpoint": ("Checkpoint", "save_weights"),
    "devices": ("host_peak_bytes", "refuse_idle_gpus"),
    "errors": ("RunError", "UsageError", "listed", "suggest"),
    "fingerprints": ("fingerprint",),
    "folder": ("check_stop", "refuse_used_folder"),
    "hooks": ("hookimpl",),
    "host": ("Host",),
    "hub": ("Commits", "Download"),
    "lazy": ("LazyTensor",),
    "locations": ("Location",),
    "loop": ("is_finished", "train"),
    "mapped_files": ("note_file_offset", "prefetch", "read_rows"),
    "options": ("Options",),
    "outputs": (
        "append_file",
        "claimed",
        "make_folder",
        "refuse_foreign",
        "write_file",
        "writing",
        "writing_folder",
        "writing_new",
    ),
    "holding": ("hold_for_job",),
    "queued": ("open_recipe", "write_job"),
    "resume": ("newest_checkpoint",),
    "placement": ("Blueprint", "check_fit", "named_tensors", "compute_dtype"),
    "plugin_hooks": ("Hook",),
    "plugins": ("load_plugins",),
    "randomness": ("Random",),
    "ranks": ("Ranks", "local"),
    "recipe": ("Recipe", "load_recipe", "shipped_recipes", "walk"),
    "recompute": ("keeping_attention",),
    "roles": ("Phase", "Role"),
    "run": ("Run",),
    "services": ("Service",),
    "settings": ("RoleOptions", "Settings"),
    "signals": (
        "STOP_SIGNALS",
        "deferring_stop_signals",
        "handling_stop_signals",
        "hold_stop_signals",
    ),
    "step": ("train_step",),
    "stored_recipe": ("recipe_of_run", "refuse_stored_code", "resumed"),
    "tensor_files": ("write_tensors", "write_values"),
    "text_files": ("read_text_file", "with_plain_spaces"),
    "threads": ("using_threads",),
}


def _find(name: str) -> object:
    if name in _HOMES:  # such as `fvtrain.recipe`, after no more than `import fvtrain`
        return import_module(f"fvtrain.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"fvtrain.{module}"), name)
    raise AttributeError(f"module 'fvtrain' has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would take any misspelt name
    __getattr__ = _find


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
