"""Feeds a tracker's library in a process of its own, where it can fail or hang and do no harm.

A back end is a class built as `Backend(folder, run_id, step, config, options)`, with the methods
`scalars(step, values)`, `video(step, name, path, caption)` and `finish(error)`.
"""

import json
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from queue import Full, Queue
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from fvtrain import Options, UsageError, hookimpl, write_file
from fvtrain.system.outputs import make_folder
from fvtrain_plugins.loggers.history import (
    Message,
    finite_numbers,
    last_logged_step,
    messages_until,
)

if TYPE_CHECKING:
    from fvtrain import Run

BACKLOG = 10_000  # messages
# Files in a tracker's folder. LAST_STEP is empty unless the tracker got every message.
RUN_ID, LAST_STEP = "run_id", "last_step"


class TrackerOptions(Options):
    timeout: Annotated[float, Field(gt=0, le=10**9)] = 120
    """Seconds to wait for the tracker when the run ends."""


class Tracker:
    """The hooks of a logger plugin. A subclass names its `library` and its `backend` class."""

    kind = "observer"
    library: str
    backend: type
    # A service that ignores a step that it has seen before gets a new run after a crash.
    keeps_first_value = False
    limits: Mapping[str, Any] = {}  # by option, the type of the values that the service takes

    def __init__(self, options: TrackerOptions) -> None:
        self.options = options
        self.messages: Queue[str | None] = Queue(BACKLOG)
        self.worker: subprocess.Popen[str] | None = None
        self.overflowed = False
        self.last_step = 0

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.library,)

    @hookimpl
    def check(self, run: "Run") -> None:
        if find_spec(self.library) is None:
            raise UsageError(f"the logger '{self.library}' needs: pip install {self.library}")
        _, name = run.key_of(self)
        stored = run.resuming.state["recipe"]["plugins"].get(name, {}) if run.resuming else {}
        for key, value in self.options.model_dump(mode="json").items():
            if value and value != stored.get(key) and (problem := self.problem_with(key, value)):
                raise run.recipe.error(run.key_of(self, key), problem)

    def problem_with(self, key: str, value: object) -> str | None:
        """Return why the back end would not start with this option, or None."""
        try:
            TypeAdapter(self.limits.get(key, object)).validate_python(value)
        except ValidationError as error:
            return f"{self.library} refuses it: {error.errors()[0]['msg']}"
        return None

    @hookimpl(tryfirst=True)  # before the log is cut back to the checkpoint
    def on_start(self, run: "Run") -> None:
        if not run.is_main:
            return
        self.run, self.last_step = run, run.step
        self.folder = make_folder(run.directory / self.library)
        run_id = self._run_to_continue()
        history: Iterable[Message] = ()
        # First, so that a kill never leaves a new id beside the old run's last step.
        write_file(self.folder / LAST_STEP, "")
        if not run_id:
            write_file(self.folder / RUN_ID, run_id := uuid.uuid4().hex[:21])
            if run.step and self.keeps_first_value:
                history = messages_until(run.directory, run.step)
                run.note(f"{self.library}: going on as the new run {run_id}, with the log so far")
        self.worker = self._start_worker()
        options = self.options.model_dump(mode="json", exclude={"timeout"})
        if "name" in options and not options["name"]:
            options["name"] = run.directory.name
        opening = "open", str(self.folder), run_id, run.step, run.resolved_recipe(), options
        feeding = self.worker.stdin, chain([opening], history)
        threading.Thread(target=self._feed, args=feeding, daemon=True).start()
        self.relay = threading.Thread(target=self._relay, args=(self.worker.stdout,), daemon=True)
        self.relay.start()

    def _run_to_continue(self) -> str | None:
        """Return the tracker's run id, unless that run's steps may not end at the checkpoint."""
        run, last_step = self.run, self.folder / LAST_STEP
        if not run.step or not (self.folder / RUN_ID).is_file():
            return None
        try:
            if self.keeps_first_value:
                is_recorded = last_step.exists()  # an earlier release did not write it
                last = (
                    int(last_step.read_text()) if is_recorded else last_logged_step(run.directory)
                )
                if last > run.step:
                    return None
            return (self.folder / RUN_ID).read_text()
        except ValueError:
            return None

    def _start_worker(self) -> subprocess.Popen[str]:
        backend = f"{self.backend.__module__}:{self.backend.__qualname__}"
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fvtrain_plugins.loggers.worker", backend],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # a Ctrl-C goes to the run, which then ends the worker
        )

    @hookimpl
    def log_metrics(self, run: "Run", metrics: dict[str, Any]) -> None:
        self.last_step = run.step
        self._send("scalars", run.step, finite_numbers(metrics))

    @hookimpl
    def log_video(self, run: "Run", name: str, path: Path, caption: str) -> None:
        self.last_step = run.step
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
        if self.worker.returncode == 0 and not self.overflowed:
            with suppress(OSError):  # the next start then begins a new run, which loses nothing
                write_file(self.folder / LAST_STEP, str(self.last_step))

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

    def _feed(self, pipe: Any, first: Iterable[Message]) -> None:
        lines = (json.dumps(message) + "\n" for message in first)
        with suppress(OSError), pipe:  # the worker may have ended, which `_relay` reports
            for line in chain(lines, iter(self.messages.get, None)):
                pipe.write(line)
                pipe.flush()

    def _relay(self, pipe: Any) -> None:
        with pipe:
            for line in pipe:
                if not line.strip():
                    continue
                prefix = "" if line.startswith(self.library) else f"{self.library}: "
                self.run.note(prefix + _redacted(line.rstrip()))
        if self.worker and (status := self.worker.wait()):
            self.run.note(f"{self.library}: its process ended with status {status}")


def _redacted(text: str) -> str:
    for name, value in os.environ.items():
        if name.endswith(("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")) and len(value) > 7:
            text = text.replace(value, f"${name}")
    return text
