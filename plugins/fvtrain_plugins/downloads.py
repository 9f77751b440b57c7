"""What a recipe needs from the Hub."""

from collections.abc import Iterator
from typing import Any

from fvtrain import Download, Location, Run


def downloads_of(run: Run) -> list[Download]:
    """`run` need not be checked, as its data may be among them."""
    listing = run.implementers("downloads")
    found: list[Download] = []
    for name, plugin in run.plugins.items():
        found += (listing[name]() or []) if name in listing else list(_hub_files(plugin.table))
    return list(dict.fromkeys(found))


def missing_downloads(run: Run) -> list[Download]:
    return [download for download in downloads_of(run) if not download.cached()]


def _hub_files(value: Any) -> Iterator[Download]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _hub_files(item)
    elif isinstance(value, str) and (download := Location(value).download):
        yield download
