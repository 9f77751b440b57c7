"""Feeds a tracker's library in a process of its own, where it can fail or hang and do no harm.

A back end is a class built as `Backend(folder, run_id, step, config, options)`, with the methods
`scalars(step, values)`, `video(step, name, path, caption)` and `finish(error)`.
"""

import json
import math
import os
import subprocess
import sys
import threading
import uuid
from importlib.util import find_spec
from pathlib import Path
from queue import Full, Queue
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from fvtrain import Options, UsageError, hookimpl

if TYPE_CHECKING:
    from fvtrain import Run

BACKLOG = 10_000  # messages


class TrackerOptions(Options):
    timeout: Annotated[float, Field(gt=0, le=10**9)] = 120
    """Seconds to wait for the tracker when the run ends."""


class Tracker:
    """The hooks of a logger plugin. A subclass names its `library` and its `backend` class."""

    kind = "observer"
    library: str
    backend: type

    def __init__(self, options: TrackerOptions) -> None:
        self.options = options
        self.messages: Queue[str | None] = Queue(BACKLOG)
        self.worker: subprocess.Popen[str] | None = None
        self.overflowed = False

    @hookimpl
    def check(self) -> None:
        if find_spec(self.library) is None:
            raise UsageError(f"the logger '{self.library}' needs: pip install {self.library}")

    @hookimpl
    def on_start(self, run: "Run") -> None:
        if not run.is_main:
            return
        self.run = run
        folder = run.directory / self.library
        folder.mkdir(exist_ok=True)
        run_id = _run_id(folder / "run_id", resuming=run.step > 0)
        self.worker = self._start_worker()
        options = self.options.model_dump(mode="json", exclude={"timeout"})
        if "name" in options and not options["name"]:
            options["name"] = run.directory.name
        self._send("open", str(folder), run_id, run.step, run.resolved_recipe(), options)
        threading.Thread(target=self._feed, args=(self.worker.stdin,), daemon=True).start()
        self.relay = threading.Thread(target=self._relay, args=(self.worker.stdout,), daemon=True)
        self.relay.start()

    def _start_worker(self) -> subprocess.Popen[str]:
        backend = f"{self.backend.__module__}:{self.backend.__qualname__}"
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fvtrain_plugins.loggers.worker", backend],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # a Ctrl-C is for the run, which then ends this in order
        )

    @hookimpl
    def log_metrics(self, run: "Run", metrics: dict[str, Any]) -> None:
        finite = {
            name: value
            for name, value in metrics.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        self._send("scalars", run.step, finite)

    @hookimpl
    def log_video(self, run: "Run", name: str, path: Path, caption: str) -> None:
        self._send("video", run.step, name, str(path), caption)

    @hookimpl
    def teardown(self, error: BaseException | None) -> None:
        if self.worker is None:
            return
        self._send("finish", None if error is None else _redacted(repr(error)))
        self._put(None)
        try:
            self.worker.wait(self.options.timeout)
        except subprocess.TimeoutExpired:
            self.worker.kill()
            self.worker.wait()
            self.run.note(f"{self.library}: no answer in {self.options.timeout:g} s; left behind")
        self.relay.join(2)

    def _send(self, *message: Any) -> None:
        if self.worker and self.worker.poll() is None:
            self._put(json.dumps(message) + "\n")

    def _put(self, line: str | None) -> None:
        try:
            self.messages.put_nowait(line)
        except Full:
            if not self.overflowed:
                self.run.note(f"{self.library} does not keep up, and will miss some steps")
            self.overflowed = True

    def _feed(self, pipe: Any) -> None:
        try:
            with pipe:
                while line := self.messages.get():
                    pipe.write(line)
                    pipe.flush()
        except OSError:
            pass  # the worker has ended, which `_relay` reports

    def _relay(self, pipe: Any) -> None:
        with pipe:
            for line in pipe:
                if not line.strip():
                    continue
                prefix = "" if line.startswith(self.library) else f"{self.library}: "
                self.run.note(prefix + _redacted(line.rstrip()))
        if self.worker and (status := self.worker.wait()):
            self.run.note(f"{self.library}: its process ended with status {status}")


def _run_id(stored: Path, resuming: bool) -> str:
    """A resumed run goes on under its old id."""
    if resuming and stored.is_file() and (run_id := stored.read_text()):
        return run_id
    run_id = uuid.uuid4().hex[:21]
    stored.write_text(run_id)
    return run_id


def _redacted(text: str) -> str:
    for name, value in os.environ.items():
        if name.endswith(("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")) and len(value) > 7:
            text = text.replace(value, f"${name}")
    return text
