"""Wraps standard output and error, so that a closed pipe loses text but never ends a command."""

import errno
import io
import os
import sys
from collections.abc import Callable, Collection
from typing import Any, TextIO

READER_GONE = (errno.EPIPE, errno.EIO)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _TolerantStream:
    def __init__(self, stream: TextIO, ignored: Collection[int]) -> None:
        self._stream, self.ignored = stream, ignored

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in self.ignored:
                raise
            if error.errno in READER_GONE:  # or the buffer would fail again at every flush
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def ignore_errors(errors: Collection[int]) -> None:
    """From now on, ignore these errno values when printing."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(stream, _TolerantStream):
            stream.ignored = errors
        elif stream and stream is getattr(sys, f"__{name}__"):  # not one that a caller put there
            setattr(sys, name, _TolerantStream(stream, errors))
