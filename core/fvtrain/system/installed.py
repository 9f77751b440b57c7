"""The entry points of installed packages. Reading them opens a file of every package."""

import sys
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from pathlib import Path


def entry_points(group: str) -> metadata.EntryPoints:
    """A group's entry points. They are read again only if a folder on `sys.path` has changed."""
    change_times = []
    for folder in map(Path, sys.path):
        with suppress(OSError):
            change_times.append((folder.absolute(), folder.stat().st_mtime_ns))
    return _read(group, tuple(change_times))


@lru_cache
def _read(group: str, cache_key: object) -> metadata.EntryPoints:
    return metadata.entry_points(group=group)
