"""Runs a sweep on this machine's devices, and shows its progress."""

import os
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from fvtrain import UsageError, cli
from fvtrain.config.settings import Settings
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.system.progress import progress_bar
from fvtrain.system.signals import handling_stop_signals
from fvtrain_plugins.launch.local import launch
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.checks import Checked
from fvtrain_plugins.sweeping.options import CPU_JOBS, TASK_COMMAND, SweepOptions
from fvtrain_plugins.sweeping.record import Outcome
from fvtrain_plugins.sweeping.workers import Ended, Worker, Workers, preload

QUIET_SECONDS = 60  # the longest time without a line, if there is no terminal for a bar


class Slots(NamedTuple):
    """The places for runs that go on at once."""

    gpus: list[str | None]  # the CUDA_VISIBLE_DEVICES of each, or None on the CPU
    nproc: int
    threads: int  # for each rank's scoring

    def __str__(self) -> str:
        gpus = dict.fromkeys(gpu for gpu in self.gpus if gpu)
        return f"{len(self.gpus)} at once on {'GPUs ' + ' | '.join(gpus) if gpus else 'the CPU'}"


def find_slots(runs: Sequence[Checked], options: SweepOptions) -> Slots:
    """Call this in a worker, as asking for the GPUs may start CUDA."""
    settings = [run.recipe.validate(Settings, run.recipe.values).run for run in runs]
    devices, nproc, cores = {run.device for run in settings}, options.nproc, os.cpu_count() or 1
    for device in devices:
        refuse_idle_gpus(device)
    groups: list[str | None] = [None]
    if "cuda" in devices or ("auto" in devices and torch.cuda.is_available()):
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, range(count)))
        groups = [",".join(names[n : n + nproc]) for n in range(0, count - nproc + 1, nproc)]
        if not groups:
            raise UsageError(
                f"each run needs {nproc} of the GPUs, but {count} are visible; "
                "lower --nproc, or set run.device=cpu"
            )
        jobs = len(groups)
    else:
        usual = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else 1
        threads = max(run.threads or usual for run in settings)
        jobs = max(1, min(CPU_JOBS, cores // (threads * nproc)))
    jobs = min(options.jobs or jobs, len(runs))
    threads = max(1, min(torch.get_num_threads(), cores // (jobs * nproc)))
    return Slots([groups[number % len(groups)] for number in range(jobs)], nproc, threads)


class LocalSweep:
    def __init__(self, runs: Sequence[Checked], slots: Slots) -> None:
        self.waiting, self.total = deque(runs), len(runs)
        self.slots, self.free = slots, list(slots.gpus)
        self.running: dict[Worker, tuple[Checked, str | None]] = {}
        self.outcomes: dict[Path, Outcome] = {}
        self.stop_signal = 0
        self.started = self.last_line = time.monotonic()

    def warm_up(self, imported: Sequence[str]) -> None:
        """Import what a worker has had to, so that the next need not."""
        # A library may start CUDA as it is imported, and then no worker could use a GPU.
        if self.waiting and not self.stop_signal and not any(self.slots.gpus):
            preload(imported)

    def run(self) -> None:
        """Go on until all runs have ended, or a signal has stopped those under way."""
        on_terminal = sys.stdout.isatty()
        with (
            Workers() as workers,
            handling_stop_signals(self._stop),
            progress_bar("", self.total, shown=on_terminal) as update,
        ):
            while self.running or (self.waiting and not self.stop_signal):
                while self.waiting and self.free and not self.stop_signal:
                    self._start(workers)
                for worker, end in workers.wait(0.5).items():
                    self._finish(worker, end)
                    self.warm_up(end.imported)
                self._show(update if on_terminal else None)

    def _show(self, update_bar: Callable[..., None] | None) -> None:
        steps = {run.folder.name: (_step(run), run.steps) for run, _ in self.running.values()}
        if update_bar:
            # At its last step, a run is yet to be saved and scored.
            share = sum(0.9 * step / total for step, total in steps.values())
            text = ", ".join(f"{step}/{total}" for step, total in steps.values())
            update_bar(completed=len(self.outcomes) + share, description=text and f"step {text}")
        elif steps and time.monotonic() > self.last_line + QUIET_SECONDS:
            self._say("; ".join(f"{name}: step {at}/{of}" for name, (at, of) in steps.items()))

    def _stop(self, number: int, frame: object) -> None:
        """Have the runs save and stop. A second Ctrl-C does not wait for that."""
        is_second = number == signal.SIGINT and self.stop_signal
        self.stop_signal = number
        for worker in list(self.running):
            worker.send_signal(signal.SIGKILL if is_second else signal.SIGTERM)

    def _start(self, workers: Workers) -> None:
        run, gpus = self.waiting.popleft(), self.free.pop(0)
        with suppress(OSError):  # so that a worker that dies at once gets no earlier reason
            (run.folder / record.FAILURE).unlink()
        worker = workers.start(partial(_work, run.folder, gpus, self.slots.nproc))
        self.running[worker] = run, gpus
        if self.stop_signal:  # it came during the fork
            worker.send_signal(signal.SIGTERM)

    def _finish(self, worker: Worker, end: Ended) -> None:
        run, gpus = self.running.pop(worker)
        self.free.append(gpus)
        outcome = record.outcome_of(run.folder)
        if (end.status or end.result or end.error) and not outcome.message:
            if self.stop_signal:
                outcome = Outcome("unfinished")
            else:
                outcome = Outcome("failed", _reason(end, run.folder))
                with suppress(OSError):
                    record.write_failure(run.folder, outcome)
        self.outcomes[run.folder] = outcome
        done, line = len(self.outcomes), f"{run.folder.name}: {outcome.state}"
        if self.waiting and not self.stop_signal:
            rounds = (self.total - done) / max(done, len(self.slots.gpus))
            left = timedelta(seconds=round((time.monotonic() - self.started) * rounds))
            line += f"; about {left} left"
        self._say(f"[{done}/{self.total}] {line}")

    def _say(self, line: str) -> None:
        print(line, flush=True)
        self.last_line = time.monotonic()


def _work(folder: Path, gpus: str | None, nproc: int) -> int:
    console = os.open(folder / record.CONSOLE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for descriptor in (1, 2):
        os.dup2(console, descriptor)
    sys.stdout = sys.stderr = os.fdopen(console, "w", buffering=1, errors="backslashreplace")
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    arguments = [*TASK_COMMAND, str(folder)]
    return launch(arguments, nproc) if nproc > 1 else cli.main(arguments)


def _reason(end: Ended, folder: Path) -> str:
    """Why a run has ended that could not record that itself."""
    if end.error:
        return str(end.error)
    status = end.status or end.result
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        return "it was killed, as happens when memory runs out; a lower --jobs needs less"
    if number in signal.valid_signals():
        return f"it was ended by a signal: {signal.strsignal(number)}"
    lines = _tail(folder / record.CONSOLE).splitlines()
    errors = [line for line in lines if line.startswith("fvtrain")]
    return ": ".join([f"it ended with status {status}", *errors[-1:]])


def _step(run: Checked) -> int:
    logged = re.findall(r"(?m)^step (\d+)/", _tail(run.folder / record.CONSOLE))
    return int(logged[-1]) if logged else 0


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**14))
        return file.read().decode(errors="replace")
    return ""
