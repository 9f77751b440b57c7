"""The signals that ask a run to save and stop. This is imported first, so it imports little."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_DEADLY = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)  # Ctrl-C ends a start-up cleanly


def hold_stop_signals() -> None:
    """Keep them waiting until `handling_stop_signals` takes them. Child processes inherit this."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _DEADLY)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _DEADLY)


def disarm() -> None:
    """So that one does no harm after a run has put its handlers back. Held ones keep waiting."""
    for number in _DEADLY:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: None)


def ignore() -> None:
    """For a process that has saved, and has only to exit."""
    for number in _DEADLY:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    release()
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
