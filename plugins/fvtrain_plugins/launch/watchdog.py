"""Ends a job that has stopped making progress."""

import faulthandler
import os
import sys
import threading
import time
from typing import Annotated, Any

from pydantic import Field

from fvtrain import Options, Run, hookimpl
from fvtrain_plugins.api import trial_options

STALLED = 3  # the exit status
GRACE = 2.0  # seconds for the other ranks to report too, before this one's exit ends them


class Watchdog:
    """Each rank that stalls names its step and hook, prints its stack, and exits."""

    kind = "observer"

    class Options(Options):
        timeout: Annotated[float, Field(gt=0, le=10**9)] = 1800
        """Seconds without entering a hook or a region. Keep it below `parallel.timeout`."""

    def __init__(self, options: Options) -> None:
        self.timeout = options.timeout
        self.finished = threading.Event()
        self.thread: threading.Thread | None = None

    @hookimpl(tryfirst=True)
    def on_start(self, run: Run) -> None:
        self.thread = threading.Thread(target=self._watch, args=(run,), daemon=True)
        self.thread.start()

    @hookimpl(trylast=True)
    def teardown(self) -> None:
        self.finished.set()
        if self.thread:
            self.thread.join()  # until it ends, it keeps the run's models in memory

    @trial_options.impl
    def trial_options(self) -> dict[str, Any]:
        return {}

    def _watch(self, run: Run) -> None:
        # Count ticks and not the clock, which runs on while a job is suspended.
        entered, idle, tick = -1, 0.0, min(self.timeout / 4, GRACE / 4)
        while not self.finished.wait(tick):
            idle += tick
            if run.regions_entered != entered:
                entered, idle = run.regions_entered, 0.0
            elif idle > self.timeout:
                print(
                    f"fvtrain: rank {run.ranks.rank} stalled for {self.timeout:g} s at step "
                    f"{run.step}, in {' > '.join(run.regions) or 'the training loop'}",
                    file=sys.stderr,
                    flush=True,
                )
                faulthandler.dump_traceback(sys.__stderr__ or 2)
                time.sleep(GRACE)
                os._exit(STALLED)
