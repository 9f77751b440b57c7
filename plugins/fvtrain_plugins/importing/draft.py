"""A recipe under construction, which records what became of each setting of its source."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from fvtrain import UsageError

Reader = Callable[[Any], Any]


class Unresolved(str):
    """Text whose value only running the source would give."""


class Draft:
    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        self.source, self.unused = source, dict(settings)
        self.tables: dict[str, Any] = {}
        # Settings that were not carried over, with the reason. Only dropped ones affect training.
        self.dropped: dict[str, str] = {}
        self.ignored: dict[str, str] = {}
        self.notes: list[str] = []
        self.required_changes: list[str] = []

    def take(self, name: str, read: Reader, default: Any) -> Any:
        """Use up a source setting, and return it as `read` parses it."""
        value = self.unused.pop(name, None)
        if isinstance(value, Unresolved):
            self.drop(name, value, "its value is known only when the script runs")
        elif value is not None:
            try:
                return read(value)
            except (ValueError, TypeError, OverflowError):
                problem = f"must be {read.__doc__}, not {_abbreviated(value)}"
                raise UsageError(f"{self.source}: {name} {problem}") from None
        return default

    def copy(self, name: str, read: Reader, *keys: str, default: Any = None) -> None:
        """Take a source setting, and put it under each of the recipe's `keys`."""
        value = self.take(name, read, default)
        if value is not None:
            for key in keys:
                self.put(key, value)

    def expect(self, name: str, read: Reader, supported: Any, reason: str, default: Any) -> None:
        """Take a setting of which fvtrain supports only one value, and report any other."""
        if (value := self.take(name, read, default)) != supported:
            self.drop(name, value, reason)

    def ignore(self, names: str, reason: str) -> None:
        """Use up settings that do not affect what is learned. `names` is separated by spaces."""
        for name in names.split():
            if name in self.unused:
                self.ignored[f"{name} = {_abbreviated(self.unused.pop(name))}"] = reason

    def require(self, change: str) -> None:
        self.required_changes.append(change)

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def drop(self, name: str, value: Any, reason: str) -> None:
        """Report a setting that affects training and is not carried over."""
        self.dropped[f"{name} = {_abbreviated(value)}"] = reason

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
            "Of no bearing on what is learned:": _setting_lines(self.ignored),
            "Notes:": self.notes,
            "Training may differ from the source's:": _setting_lines(self.dropped),
            "Change this before training:": self.required_changes,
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


def _setting_lines(settings: dict[str, str]) -> list[str]:
    return [f"not carried over: {setting}: {reason}" for setting, reason in settings.items()]


def _printable(line: str) -> str:
    """Escape the line if a character in it could end a TOML comment."""
    return line if line.isprintable() else json.dumps(line)[1:-1]


def _abbreviated(value: Any) -> str:
    # YAML's aliases can make a small file hold a vast list.
    is_nested = isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    if is_nested or isinstance(value, dict):
        return "…"
    return f"{value!s:.70}"
