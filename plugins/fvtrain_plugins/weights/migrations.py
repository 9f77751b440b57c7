"""Release 0.2 misread a few files. A run that it trained on top of one goes on with that base."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AS_RELEASE_0_2 = ContextVar("as_release_0_2", default=False)


@contextmanager
def reading_as_0_2(wanted: bool) -> Iterator[None]:
    """Only for a base whose stored fingerprint will be compared with the result."""
    token = _AS_RELEASE_0_2.set(wanted)
    try:
        yield
    finally:
        _AS_RELEASE_0_2.reset(token)


def reads_as_0_2() -> bool:
    return _AS_RELEASE_0_2.get()
