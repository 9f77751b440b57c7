"""Errors that the command reports with a message, and helpers for such messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """A mistake in the user's input. The command exits 2, without a traceback."""


class RunError(Exception):
    """A run that cannot continue. The command exits 1, without a traceback."""


class Diverged(RunError):
    """Training has reached NaN or infinity, and would again if it were repeated."""


def listed(names: Iterable[str], most: int = 8) -> str:
    """Join names for a message: all of them, or the first `most` and a count of the rest."""
    items = list(names)
    more = f"; and {len(items) - most} more" if len(items) > most else ""
    return "; ".join(items[:most]) + more


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or else all of them."""
    valid = sorted(choices)
    if close := get_close_matches(name, valid, n=1) or get_close_matches(name.lower(), valid, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Valid here: {', '.join(valid) or 'nothing'}."
