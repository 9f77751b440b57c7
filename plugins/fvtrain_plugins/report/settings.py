"""Groups runs into settings: runs that are alike in all but their seed."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fvtrain_plugins.report.recipes import SEED, deciding_keys
from fvtrain_plugins.report.runs import RunRecord

MAX_LABEL_KEYS = 4
STARTS = "plugins.stored_weights.runs"


class Setting(NamedTuple):
    values: dict[str, Any]  # of the keys that tell the settings apart; None where one is unset
    runs: list[RunRecord]
    is_repeat: bool  # of an earlier setting, with the same seeds

    @property
    def label(self) -> str:
        if not 0 < len(self.values) <= MAX_LABEL_KEYS:
            return self.runs[0].name + f" and {len(self.runs) - 1} more" * (len(self.runs) > 1)
        named = (f"{key} = {value_text(value)}" for key, value in self.values.items())
        return ", ".join(named)


def value_text(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def group(runs: list[RunRecord]) -> list[Setting]:
    """Return the settings in the order of their first runs.

    A run that repeats a seed is no further sample, so it begins another setting.
    """
    swept = list(dict.fromkeys(key for run in runs for key in run.swept if key != SEED))
    observers = set[str]().union(*(run.observers for run in runs))
    others = deciding_keys({key for run in runs for key in run.recipe} - {*swept}, observers)
    # Every run of a sweep's point takes some values from the point's first.
    firsts = {(run.sweep, _values(run, swept)): run for run in reversed(runs) if run.recipe}
    views = [_view(run, firsts.get((run.sweep, _values(run, swept)), run)) for run in runs]
    started = [view for view in views if view.recipe]
    differing = [key for key in sorted(others) if _differs(started, key)]
    groups: dict[tuple[Hashable, int], list[RunRecord]] = defaultdict(list)
    repeats: dict[Hashable, int] = defaultdict(int)
    chosen: dict[Hashable, RunRecord] = {}
    for run, view in zip(runs, views, strict=True):
        identity = _values(view, swept + differing), None if view.recipe else run.sweep
        repeats[identity, run.seed] += 1
        place = identity, repeats[identity, run.seed]
        groups[place].append(run)
        chosen[place] = view
    keys = swept + [key for key in differing if not _follows_the_grid(started, key, swept)]
    return [
        Setting({key: _value(chosen[place], key) for key in keys}, members, place[1] > 1)
        for place, members in groups.items()
    ]


def _view(run: RunRecord, first: RunRecord) -> RunRecord:
    """Return `run` with the recipe that it is grouped by."""
    if not run.recipe:  # it has not started
        return replace(run, recipe=first.recipe)
    if run.sweep and STARTS in first.recipe:  # `--from SWEEP` gives each seed its own start
        return replace(run, recipe=run.recipe | {STARTS: first.recipe[STARTS]})
    return run


def _follows_the_grid(runs: list[RunRecord], key: str, swept: list[str]) -> bool:
    """Whether `key` needs no column, as the options of a plugin that a sweep turns on and off."""

    def differs_within(group_of: Callable[[RunRecord], Hashable], among: list[RunRecord]) -> bool:
        parts = defaultdict(list)
        for run in among:
            parts[group_of(run)].append(run)
        return any(_differs(part, key) for part in parts.values())

    if not differs_within(lambda run: run.sweep, [run for run in runs if run.sweep]):
        return False
    return not differs_within(lambda run: _values(run, swept), runs)


def _differs(runs: list[RunRecord], key: str) -> bool:
    return any(run.recipe.get(key) != runs[0].recipe.get(key) for run in runs)


def _value(run: RunRecord, key: str) -> Any:
    return run.swept[key] if key in run.swept else run.recipe.get(key)


def _values(run: RunRecord, keys: Sequence[str]) -> Hashable:
    return _hashable([_value(run, key) for key in keys])


def _hashable(value: object) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
