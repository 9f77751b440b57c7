"""What a recipe needs from the Hub."""

from collections.abc import Iterator
from typing import cast

from fvtrain import Download, Location, Run


def downloads_of(run: Run) -> list[Download]:
    """List every plugin's files on the Hub. `run` may be unchecked, as its data may be missing."""
    hooks = run.implementers("downloads")
    downloads: list[Download] = []
    for name, plugin in run.plugins.items():
        if name in hooks:
            downloads += cast(list[Download] | None, hooks[name]()) or []
        else:
            downloads += _hub_files(plugin.table)
    return list(dict.fromkeys(downloads))


def _hub_files(value: object) -> Iterator[Download]:
    if isinstance(value, dict):
        yield from _hub_files(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _hub_files(item)
    elif isinstance(value, str) and (download := Location(value).download):
        yield download
