"""Keeps a run from rotating a checkpoint away while another command reads it.

A lease is a shared lock on a file that is open for reading. So it needs no right to write, and a
reader that is killed leaves nothing behind. `filelock` has only exclusive locks of this kind.
"""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_open_files: dict[Path, BinaryIO] = {}


def take(path: Path) -> None:
    """Lease the file `path`, until `release_all`."""
    path = path.absolute()  # `lost` may be asked from another working directory
    with suppress(OSError):  # not every file system has locks
        _close(path)
        _open_files[path] = path.open("rb")
        fcntl.flock(_open_files[path], fcntl.LOCK_SH | fcntl.LOCK_NB)


def release_all() -> None:
    for path in list(_open_files):
        _close(path)


def lost() -> list[Path]:
    """The leased files that have been deleted or renamed despite the lease."""
    return [path for path in _open_files if not path.exists()]


@contextmanager
def unless_leased(path: Path) -> Iterator[bool]:
    """Yield whether `path` is free of leases. If so, it stays free until the block ends."""
    is_free = True
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(path.open("rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _close(path: Path) -> None:
    if file := _open_files.pop(path, None):
        file.close()
