"""Searches the savings for a few cheap ones with which a recipe fits the GPU and the host."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import NamedTuple

from fvtrain_plugins.planning.savings import Savings

Groups = list[list[str]]


class Fit(NamedTuple):
    device: bool
    host: bool


def search(savings: Savings, measure: Callable[[tuple[str, ...]], Fit]) -> tuple[str, ...] | None:
    """Return the overrides. They round weights or state only if nothing else will do."""
    measured = cache(measure)

    def fit(groups: Groups) -> Fit:
        return measured(_overrides(groups))

    if (exact := _on_top_of([], savings, fit)) is not None:
        return _overrides(exact)
    if not savings.rounding or (chosen := _on_top_of(savings.rounding, savings, fit)) is None:
        return None
    for group in reversed(savings.rounding):
        if all(fit(fewer := _without(chosen, group))):
            chosen = fewer
    return _overrides(chosen)


def _on_top_of(base: Groups, savings: Savings, fit: Callable[[Groups], Fit]) -> Groups | None:
    """Find the fewest of the cheapest savings that fit the GPU, and then relieve the host."""
    exact = savings.exact
    count = bisect_left(range(len(exact) + 1), True, key=lambda n: fit(exact[:n] + base).device)
    if count > len(exact):
        return None
    chosen = exact[:count] + base
    if count > 1 and all(fit(last_alone := [exact[count - 1], *base])):
        return last_alone
    for group in savings.on_host:
        if not fit(chosen).host:
            chosen = [*_without(chosen, group), group]
    for group in reversed(exact[:count]):  # one that moves memory to the host may be needless
        if not fit(chosen).host and group not in savings.on_host:
            chosen = fewer if fit(fewer := _without(chosen, group)).device else chosen
    return chosen if all(fit(chosen)) else None


def _without(groups: Groups, dropped: list[str]) -> Groups:
    return [group for group in groups if group != dropped]


def _overrides(groups: Groups) -> tuple[str, ...]:
    final_values = dict(override.split("=", 1) for override in chain(*groups))
    return tuple(f"{key}={value}" for key, value in final_values.items())
