"""Turns a sweep's options into its runs, and fits those into what its folder already holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

from fvtrain import Recipe, UsageError, load_recipe
from fvtrain.config.recipe import nested, walk
from fvtrain.config.settings import FREE_KEYS, Settings
from fvtrain.errors import listed
from fvtrain.plugins.loading import Selection, file_and_class
from fvtrain.system.outputs import LOCK
from fvtrain_plugins.data.digests import file_sha256, json_sha256
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.grid import (
    MAX_RUNS,
    folder_name,
    identity,
    parse_grid,
    refuse_overlaps,
    short_key,
)
from fvtrain_plugins.sweeping.options import SweepOptions
from fvtrain_plugins.sweeping.record import Point, Sweep

SEED = "run.seed"
STARTS = ("plugins", "stored_weights", "runs")  # what `--from` sets
# What a new folder may hold: from the system, or from a sweep that was killed as it began.
LEFTOVERS = (LOCK, f".{record.RECORD}.*", "lost+found", ".DS_Store")


@dataclass
class Trial:
    """A run that the command asks for."""

    setting: dict[str, Any]
    seed: int
    assignments: list[str]  # that `fvtrain RECIPE` would take with --set
    recipe: Recipe

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"the run with {' '.join(self.assignments)}: {error}") from None


class Design:
    """The runs of one command. Making it refuses all that can be refused without the plugins."""

    def __init__(self, options: SweepOptions) -> None:
        axes = parse_grid(options.grid)
        refuse_overlaps(axes, options.overrides)
        self.base = load_recipe(options.recipe, options.overrides, options.overlays)
        seeds = self._seeds(axes.pop(SEED, None), options.seeds)
        self.grid = {key: list(axis.values()) for key, axis in axes.items()}
        if (count := math.prod(map(len, axes.values())) * len(seeds)) > MAX_RUNS:
            raise UsageError(f"this is {count:,} runs, and a sweep may have at most {MAX_RUNS:,}")
        # Seed by seed, so that a sweep that is cut short still compares all its settings.
        self.trials = []
        for seed, texts in product(seeds, product(*axes.values())):
            written = dict(zip(axes, texts, strict=True))
            setting = {key: axes[key][text] for key, text in written.items()}
            assignments = [*(f"{key}={text}" for key, text in written.items()), f"{SEED}={seed}"]
            self.trials.append(trial := Trial(setting, seed, assignments, deepcopy(self.base)))
            with trial.named_in_errors():
                for assignment in assignments:
                    trial.recipe.override(assignment)
                trial.recipe.validate(Settings, trial.recipe.values)
                _start_from_matching_runs(trial)

    def __str__(self) -> str:
        seeds = dict.fromkeys(str(trial.seed) for trial in self.trials)
        count = "1 run" if len(self.trials) == 1 else f"{len(self.trials)} runs"
        return f"{self.base.name}: {count} (seeds: {listed(seeds)})"

    def _seeds(self, axis: dict[str, Any] | None, count: int | None) -> list[int]:
        if axis and count:
            raise UsageError(f"give the seeds with --seeds or with --grid {SEED}=…, but not both")
        first = dict(walk(self.base.values)).get(("run", "seed"), 0)
        seeds = list(axis.values()) if axis else [first]
        if wrong := [seed for seed in seeds if type(seed) is not int]:
            raise UsageError(f"{SEED} must be a whole number, not {wrong[0]!r}")
        return seeds if axis else list(range(first, first + (count or 1)))

    def fixed(self) -> dict[str, str]:
        """A digest of each key that all runs share. Not the value, as that may be a secret."""
        digests = {}
        for key, value in walk(self.base.values):
            name = ".".join(key)
            is_free = name in (SEED, *self.grid) or any(fnmatchcase(name, k) for k in FREE_KEYS)
            is_plugin = len(key) == 2 and key[0] == "plugins"
            if is_free or (isinstance(value, dict) and not is_plugin):
                continue
            content = {} if isinstance(value, dict) else value
            if key[0] == "plugins" and key[2:] == ("plugin_file",):
                path = self.base.validate(Selection, {"plugin_file": value}, key[:2]).plugin_file
                file, class_name = file_and_class(str(path))
                content = [file.is_file() and file_sha256(file), class_name]
            digests[name] = json_sha256(identity(content))[:16]
        return digests

    def default_folder(self) -> Path:
        """More seeds or values keep the folder, and any other change gets a new one."""
        keys = sorted(self.grid)
        digest = json_sha256([keys, sorted(self.fixed().items())])[:6]
        swept = "_".join(short_key(key, keys) for key in keys)[:60] or "seeds"
        return Path("runs", f"{self.base.name:.60}_sweep_{swept}_{digest}")

    def placed_in(self, folder: Path) -> tuple[Sweep, list[Path]]:
        """The folder's record with these runs added, and each trial's folder. It writes nothing."""
        earlier = self._earlier(folder)
        runs = {identity([run.setting, run.seed]): run for run in earlier.runs}
        taken = {run.folder.lower() for run in earlier.runs}
        taken |= {path.name.lower() for path in folder.glob("*")}
        folders = []
        for trial in self.trials:
            key = identity([trial.setting, trial.seed])
            if key not in runs:
                setting = {name: trial.setting[name] for name in earlier.grid}
                runs[key] = Point(folder_name(setting, trial.seed, taken), setting, trial.seed)
                taken.add(runs[key].folder.lower())
            folders.append(folder / runs[key].folder)
        grid = {}
        for name, values in earlier.grid.items():
            known = set(map(identity, values))
            grid[name] = values + [new for new in self.grid[name] if identity(new) not in known]
        return Sweep(earlier.recipe, grid, list(runs.values()), earlier.fixed), folders

    def _earlier(self, folder: Path) -> Sweep:
        fixed = self.fixed()
        if not record.is_sweep(folder):
            names = (path.name for path in folder.glob("*"))
            foreign = sorted(n for n in names if not any(fnmatchcase(n, k) for k in LEFTOVERS))
            if foreign:
                raise UsageError(
                    f"{folder} holds {listed(foreign, 3)}, and no sweep; choose another --output"
                )
            return Sweep(self.base.name, self.grid, [], fixed)
        earlier = record.read(folder)
        changed = sorted({key for key, _ in earlier.fixed.items() ^ fixed.items()})
        if earlier.recipe != self.base.name:
            difference = f"of the recipe {earlier.recipe}"
        elif earlier.grid.keys() != self.grid.keys():
            difference = f"over {listed(earlier.grid) or 'seeds alone'}"
        elif changed:
            difference = f"which differs in {listed(changed)}"
        else:
            return earlier
        raise UsageError(
            f"{folder} holds another sweep, {difference}. Only seeds and values can be added; "
            "choose another --output"
        )


def _start_from_matching_runs(trial: Trial) -> None:
    """Where `--from` names a sweep, take its run with the same seed and the same swept values."""
    starts = dict(walk(trial.recipe.values)).get(STARTS)
    if not isinstance(starts, list) or not all(isinstance(start, str) for start in starts):
        return
    source, base = trial.recipe.origins[STARTS]
    matched = [_matching_run(base / Path(start).expanduser(), trial) or start for start in starts]
    trial.recipe.merge(nested(STARTS, matched), source, base)


def _matching_run(folder: Path, trial: Trial) -> str | None:
    if not record.is_sweep(folder):
        return None
    earlier = record.read(folder)
    shared = earlier.grid.keys() & trial.setting.keys()
    runs = [
        folder / run.folder
        for run in earlier.runs
        if run.seed == trial.seed
        and all(identity(run.setting[key]) == identity(trial.setting[key]) for key in shared)
    ]
    if len(runs) != 1:
        raise UsageError(
            f"the sweep {folder} has {len(runs)} runs with this seed and these values, and --from "
            "needs one; name a run in it"
        )
    if not record.is_trained(runs[0]):
        raise UsageError(f"it would start from {runs[0]}, which has not finished its training")
    return str(runs[0])
