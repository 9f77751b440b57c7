"""Failures that the command reports in words."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """A mistake in the user's input. The command exits 2, without a traceback."""


class RunError(Exception):
    """A run that cannot go on. The command exits 1, without a traceback."""


def listed(names: Iterable[str], most: int = 8) -> str:
    """The names for a message: all of them, or the first few and how many are left."""
    every = list(names)
    more = f"; and {len(every) - most} more" if len(every) > most else ""
    return "; ".join(every[:most]) + more


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or else all of them."""
    valid = sorted(choices)
    if close := get_close_matches(name, valid, n=1) or get_close_matches(name.lower(), valid, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Valid here: {', '.join(valid) or 'nothing'}."
