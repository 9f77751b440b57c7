"""What a recipe needs from the Hub."""

from collections.abc import Iterator
from typing import cast

from fvtrain import Download, Location, Run


def downloads_of(run: Run) -> list[Download]:
    """`run` need not be checked, as its data may be among them."""
    listing = run.implementers("downloads")
    found: list[Download] = []
    for name, plugin in run.plugins.items():
        if name in listing:
            found += cast(list[Download] | None, listing[name]()) or []
        else:
            found += _hub_files(plugin.table)
    return list(dict.fromkeys(found))


def missing_downloads(run: Run) -> list[Download]:
    return [download for download in downloads_of(run) if not download.cached()]


def _hub_files(value: object) -> Iterator[Download]:
    if isinstance(value, dict):
        yield from _hub_files(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _hub_files(item)
    elif isinstance(value, str) and (download := Location(value).download):
        yield download
