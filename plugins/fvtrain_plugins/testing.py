"""The body of `fvtrain.testing`: run a plugin on nano, and check that it resumes exactly."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fvtrain import Run, load_recipe, train

TIMINGS = ("step_time_s", "peak_memory_gib", "peak_reserved_gib", "perf/")
SMALL = ("run.global_batch=4", "run.log_every=1", "run.device=cpu")
OBSERVERS = ("before_after", "validation", "collapse_watch")
_ADVICE = "differs after a resume; keep the plugin's state with state_dict and load_state_dict"


def train_on_nano(
    plugin: type | str | None,
    output: str | Path,
    options: Mapping[str, Any] | None = None,
    *,
    recipe: str = "self_forcing_dmd",
    steps: int = 2,
    overrides: Sequence[str] = (),
    stop_after: int | None = None,
    resume: bool = False,
) -> Run:
    """Train a few small steps of `recipe` with `plugin`: a class, an installed name, or None."""
    quiet = [f"plugins.{name}.enabled=false" for name in OBSERVERS if name != plugin]
    loaded = load_recipe(recipe, [f"run.steps={steps}", *SMALL, *quiet, *overrides])
    if plugin is not None:
        if isinstance(plugin, str):
            name = plugin
        else:
            name = plugin.__name__
            loaded.classes[name] = plugin
        loaded.merge({"plugins": {name: dict(options or {})}}, "options", Path.cwd())
    return train(loaded, output, stop_after=stop_after, resume=resume)


def check_resume(
    plugin: type | str,
    output: str | Path,
    options: Mapping[str, Any] | None = None,
    *,
    steps: int = 3,
    **settings: Any,
) -> Run:
    """Assert that a run stopped after every step ends with an unbroken one's weights and log."""
    whole, parts = Path(output, "whole"), Path(output, "parts")
    run = train_on_nano(plugin, whole, options, steps=steps, **settings)
    for stop in range(1, steps + 1):
        train_on_nano(
            plugin, parts, options, steps=steps, stop_after=stop, resume=stop > 1, **settings
        )
    _compare_logs(whole, parts)
    _compare_weights(whole, parts)
    return run


def _compare_logs(whole: Path, parts: Path) -> None:
    for expected, actual in zip(_log(whole), _log(parts), strict=True):
        for name in sorted(expected.keys() | actual.keys()):
            if expected.get(name) != actual.get(name) and not name.startswith(TIMINGS):
                raise AssertionError(f"'{name}' at step {actual['student_step']} {_ADVICE}")


def _compare_weights(whole: Path, parts: Path) -> None:
    for path in (whole / "latest").glob("*.safetensors"):
        resumed = load_file(parts / "latest" / path.name)
        for name, tensor in load_file(path).items():
            if not torch.equal(tensor, resumed[name]):
                raise AssertionError(f"{name} of {path.stem} {_ADVICE}")


def _log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "train_log.jsonl").read_text().splitlines()]
