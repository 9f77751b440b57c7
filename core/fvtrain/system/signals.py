"""The signals that ask a run to save and stop. This is imported first, so it imports little."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_FATAL = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)  # Ctrl-C ends a start-up cleanly


def block_stop_signals() -> None:
    """Block stop signals until `handling_stop_signals` is entered. Child processes inherit it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FATAL)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FATAL)


def disarm() -> None:
    """Make stop signals harmless once a run has removed its handlers. Blocked ones still wait."""
    for number in _FATAL:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: None)


def ignore() -> None:
    """Ignore stop signals, in a process that has saved and has only to exit."""
    for number in _FATAL:
        signal.signal(number, signal.SIG_IGN)


class Stopped(KeyboardInterrupt):
    """A signal that ends a command as Ctrl-C does, so that it cleans up on its way out."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.status = 128 + number


@contextmanager
def interrupting() -> Iterator[None]:
    """Turn the first stop signal into `Stopped`. Only Ctrl-C interrupts the clean-up as well."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1 or number == signal.SIGINT:
            raise Stopped(number)

    with handling_stop_signals(interrupt):
        yield


@contextmanager
def deferring_stop_signals() -> Iterator[None]:
    """Let a few quick steps end before a stop signal takes effect."""
    received: list[int] = []
    try:
        with handling_stop_signals(lambda number, frame: received.append(number)):
            yield
    finally:
        for number in received[:1]:
            signal.raise_signal(number)


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        release()
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
