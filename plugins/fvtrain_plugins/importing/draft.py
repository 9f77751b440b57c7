"""A recipe in the making, which knows what it has and has not used of its source."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from fvtrain import UsageError

KINDS = {"count": "a whole number above 0", "integer": "a whole number", "number": "a number"}


class Unresolved(str):
    """Text whose value only running the source would give."""


class Draft:
    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        self.source, self.unused = source, dict(settings)
        self.tables: dict[str, Any] = {}
        # Each setting that was not carried over, and why: those that matter, and the others.
        self.dropped: dict[str, str] = {}
        self.discarded: dict[str, str] = {}
        self.notes: list[str] = []
        self.needs: list[str] = []  # what the user must change

    def take(self, name: str, read: Callable[[Any], Any], default: Any) -> Any:
        value = self.unused.pop(name, None)
        if isinstance(value, Unresolved):
            self.drop(name, value, "its value is known only when the script runs")
        elif value is not None:
            try:
                return read(value)
            except (ValueError, TypeError, OverflowError):
                wanted = KINDS.get(read.__name__, read.__doc__)
                raise UsageError(
                    f"{self.source}: {name} must be {wanted}, not {_shown(value)}"
                ) from None
        return default

    def carry(self, name: str, read: Callable[[Any], Any], *keys: str, default: Any = None) -> None:
        value = self.take(name, read, default)
        if value is None:
            return
        for key in keys:
            self.put(key, value)

    def expect(
        self, name: str, read: Callable[[Any], Any], ours: Any, why: str, default: Any
    ) -> None:
        """A setting of which fvtrain has only one value."""
        if (value := self.take(name, read, default)) != ours:
            self.drop(name, value, why)

    def discard(self, names: str, why: str) -> None:
        """For settings that have no bearing on what is learned."""
        for name in names.split():
            if name in self.unused:
                self.discarded[f"{name} = {_shown(self.unused.pop(name))}"] = why

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def drop(self, name: str, value: Any, why: str) -> None:
        self.dropped[f"{name} = {_shown(value)}"] = why

    def put(self, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        table = self.tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = value

    def remarks(self) -> list[str]:
        for name in list(self.unused):
            self.drop(name, self.unused.pop(name), "import knows no counterpart")
        # What matters most comes last, where a terminal leaves it in view.
        sections = {
            "Of no bearing on what is learned:": _listed(self.discarded),
            "Notes:": self.notes,
            "Training may differ from the source's:": _listed(self.dropped),
            "Change this before training:": self.needs,
        }
        lines = []
        for heading, section in sections.items():
            if section:
                lines += [heading, *(f"  {_printable(line)}" for line in section)]
        return lines

    def text(self) -> str:
        order = ("run", "checkpoint", "parallel", "precision", "roles", "plugins")
        tables = {name: self.tables[name] for name in order if name in self.tables}
        header = "".join(f"# {line}\n" for line in ["Made by fvtrain import.", *self.remarks()])
        return f"{header}\n{tomli_w.dumps(tables)}"


def _listed(settings: dict[str, str]) -> list[str]:
    return [f"not carried over: {setting}: {why}" for setting, why in settings.items()]


def _printable(line: str) -> str:
    """Escaped, if a character in it could end a TOML comment."""
    return line if line.isprintable() else json.dumps(line)[1:-1]


def _shown(value: Any) -> str:
    # YAML's aliases can make a small file hold a vast list.
    is_nested = isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    if is_nested or isinstance(value, dict):
        return "…"
    return f"{value!s:.70}"


def number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(found := float(value)):
        raise ValueError
    return found


def integer(value: Any) -> int:
    if (found := number(value)) % 1:
        raise ValueError
    return int(found)


def count(value: Any) -> int:
    if (found := integer(value)) < 1:
        raise ValueError
    return found


def text(value: Any) -> str:
    """text"""
    if isinstance(value, bool | list | dict):
        raise ValueError
    return str(value).encode(errors="replace").decode()


def word(value: Any) -> str:
    """text"""
    return text(value).strip().lower()


def switch(value: Any) -> bool:
    """true or false"""
    spelt = str(value).lower() if isinstance(value, bool | int | str) else ""
    if spelt not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError
    return spelt in ("true", "1", "yes")


def numbers(value: Any) -> list[float]:
    """a list of numbers"""
    parts = value if isinstance(value, list) else text(value).replace(",", " ").split()
    found = [number(part) for part in parts]
    return [int(each) if each.is_integer() else each for each in found]


def texts(value: Any) -> list[str]:
    """a list of names"""
    if isinstance(value, list):
        return [text(each) for each in value]
    return text(value).replace(",", " ").split()
