"""Standard output and error that cannot end a command: a closed pipe loses only words."""

import errno
import io
import os
import sys
from collections.abc import Callable, Collection
from typing import Any, TextIO

NOBODY_READS = (errno.EPIPE, errno.EIO)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Forgiving:
    def __init__(self, stream: TextIO, forgiven: Collection[int]) -> None:
        self._stream, self.forgiven = stream, forgiven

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
            if error.errno not in self.forgiven:
                raise
            if error.errno in NOBODY_READS:  # or the buffer would fail again at every flush
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def forgive(errors: Collection[int]) -> None:
    """From now on, printing goes on past these errors."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(stream, _Forgiving):
            stream.forgiven = errors
        elif stream and stream is getattr(sys, f"__{name}__"):  # not one that a caller put there
            setattr(sys, name, _Forgiving(stream, errors))
