"""Processes that are forked from this one, so that each starts with its imports done.

This process only imports, and never builds a run or computes. So a worker inherits no state from
another, and neither CUDA nor OpenMP's threads, which do not survive a fork.
"""

import atexit
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self, TypeVar, cast

from fvtrain import RunError, UsageError
from fvtrain.system import signals

T = TypeVar("T")
# What workers import of these, this process imports too. A user's own modules are not among them,
# as importing one may change the runs that do not select it.
SHARED_PACKAGES = (
    *("fvtrain", "fvtrain_plugins", "torch", "numpy", "sympy", "safetensors", "pyarrow", "av"),
    *("PIL", "diffusers", "transformers", "peft", "huggingface_hub", "ftfy", "jinja2"),
)


class Ended(NamedTuple):
    status: int  # the worker's exit status: negative if a signal has killed it
    result: Any = None
    error: Exception | None = None
    imported: tuple[str, ...] = ()


class Worker:
    def __init__(self, work: Callable[[], object], lifeline: tuple[int, int]) -> None:
        context = multiprocessing.get_context("fork")
        self.reader, writer = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(work, writer, lifeline))
        # The worker must not get a signal while it still has this process's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            writer.close()

    def send_signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def ended(self) -> Ended | None:
        """How it has ended, or None while it is at work."""
        if self.process.is_alive() and not self.reader.poll():
            return None
        answer = ()
        with self.reader, suppress(EOFError):
            if self.reader.poll():
                answer = self.reader.recv()
        self.process.join()
        return Ended(self.process.exitcode or 0, *answer)


class Workers:
    """No worker outlives the `with` block, or this process if it is killed."""

    def __init__(self) -> None:
        self.running: list[Worker] = []

    def __enter__(self) -> Self:
        self._lifeline = os.pipe()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.running:
            worker.process.kill()
            worker.process.join()
        for descriptor in self._lifeline:
            os.close(descriptor)

    def start(self, work: Callable[[], object]) -> Worker:
        self.running.append(worker := Worker(work, self._lifeline))
        return worker

    def wait(self, seconds: float) -> dict[Worker, Ended]:
        """Return the workers that end within `seconds`, as soon as there is one."""
        wait([worker.reader for worker in self.running], seconds)
        ends = {worker: end for worker in self.running if (end := worker.ended())}
        self.running = [worker for worker in self.running if worker not in ends]
        return ends


def in_worker(work: Callable[[], T]) -> tuple[T, tuple[str, ...]]:
    """Return the result of `work`, and the modules that it has imported."""
    with Workers() as workers:
        worker = workers.start(work)
        while not (ends := workers.wait(1)):
            pass
    end = ends[worker]
    if end.error:
        raise end.error
    if end.status:
        raise RunError(f"a worker has ended with status {end.status}")
    return cast(T, end.result), end.imported


def preload(modules: Iterable[str]) -> None:
    for name in modules:
        if name.partition(".")[0] in SHARED_PACKAGES:
            with suppress(ImportError):  # some modules are only made by others
                import_module(name)


def _finalise() -> None:
    """Do what Python does on exit and a fork does not, as a plugin's files may count on it."""
    atexit._run_exitfuncs()
    for item in gc.get_objects():  # only the worker's own, as the rest are frozen
        if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()


def _work(work: Callable[[], object], writer: Connection, lifeline: tuple[int, int]) -> None:
    os.setsid()  # so that a Ctrl-C comes only from the sweep, and not from the terminal too
    os.close(lifeline[1])  # the pipe then closes when the sweep dies
    threading.Thread(target=lambda: (os.read(lifeline[0], 1), os._exit(1)), daemon=True).start()
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # the others wait for a handler
    gc.freeze()  # or each collection would walk, and so copy, all that is imported
    atexit._clear()  # those are the sweep's to run
    known, result, error = set(sys.modules), None, None
    try:
        result = work()
    except (UsageError, RunError, OSError) as expected:
        error = expected
    except Exception as unexpected:
        traceback.print_exc()
        error = RunError(f"{type(unexpected).__name__}: {unexpected}")
    signals.ignore()
    _finalise()
    writer.send((result, error, tuple(name for name in list(sys.modules) if name not in known)))
