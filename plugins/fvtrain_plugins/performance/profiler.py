"""The `profiler` plugin: the run's regions, for NVTX, `torch.profiler` and a table."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch.profiler import ProfilerActivity, profile, record_function

from fvtrain import Options, Run, hookimpl, write_file, writing
from fvtrain_plugins.performance.nsys import UNDER_NSYS
from fvtrain_plugins.performance.regions import RegionTimes, region_table

FOLDER = "profile"


class Profiler:
    """Records a window of steps into the run's `profile/` folder."""

    kind = "observer"
    writes = tuple(f"{FOLDER}/{name}_rank*" for name in ("regions", "trace", "operators"))

    class Options(Options):
        steps: tuple[NonNegativeInt, NonNegativeInt] = (2, 3)
        """The window's first and last step. Step 0 is the loading of the models."""
        ranks: list[NonNegativeInt] = Field([0], min_length=1)
        """The ranks that record."""
        regions: list[str] = Field(["*"], min_length=1)
        """Glob patterns of the regions to mark and time, with all that they contain."""
        trace: bool = True
        """Record operators with `torch.profiler`, as a Chrome trace. It slows the window down."""
        shapes: bool = False
        """Put the operators' input shapes in the trace."""
        stacks: bool = False
        """Put Python stacks in the trace."""
        flops: bool = False
        """Estimate the operators' FLOPs."""

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if self.steps[0] > self.steps[1]:
                raise ValueError("steps must be [first, last]")
            if not self.trace and (self.shapes or self.stacks or self.flops):
                raise ValueError("shapes, stacks and flops need trace = true")
            return self

    def __init__(self, options: Options) -> None:
        self.options, self.window = options, options.steps
        self.times: RegionTimes | None = None  # while the window is open
        self.recording: Any = None
        self.under_nsys = bool(os.environ.get(UNDER_NSYS))

    @hookimpl
    def check(self, run: Run) -> None:
        if max(self.options.ranks) >= run.ranks.world:
            problem = f"must stay below the world size, {run.ranks.world}"
            raise run.recipe.error(run.key_of(self, "ranks"), problem)
        self._check_window(run)

    def _check_window(self, run: Run) -> None:
        """Refuse a window that this start never reaches, or move it if it is the default."""
        state, (first, last) = run.resuming.state if run.resuming else None, self.window
        _, name = run.key_of(self)
        if state and state["recipe"]["plugins"].get(name, {}).get("steps") == [first, last]:
            return
        done, end = state["student_step"] if state else 0, run.settings.run.steps
        if first == 0 or (first <= end and last > done):
            return
        if "steps" in self.options.model_fields_set:
            problem = f"would record nothing, as this start takes steps {done + 1} to {end}"
            raise run.recipe.error(run.key_of(self, "steps"), problem)
        self.window = min(done + first, end), done + last

    @hookimpl(wrapper=True)
    def setup(self, run: Run) -> Any:
        self._update_window(run)
        return (yield)

    @hookimpl(wrapper=True)
    def before_step(self, run: Run) -> Any:
        """A wrapper is not timed as a region, and runs before every other plugin."""
        self._update_window(run)
        return (yield)

    @hookimpl(wrapper=True)
    def on_finish(self, run: Run) -> Any:
        self._close_window(run)
        return (yield)

    @hookimpl(wrapper=True)
    def teardown(self, run: Run) -> Any:
        self._close_window(run)
        return (yield)

    @hookimpl
    def around_region(self, run: Run, name: str) -> AbstractContextManager[None] | None:
        if self.times is None or not any(
            fnmatchcase(region, glob) for region in run.regions for glob in self.options.regions
        ):
            return None
        return self._marked(run, name, self.times)

    @contextmanager
    def _marked(self, run: Run, name: str, times: RegionTimes) -> Iterator[None]:
        with ExitStack() as stack:
            if run.device.type == "cuda":
                stack.enter_context(torch.cuda.nvtx.range("{}", name))
            if self.recording:
                stack.enter_context(record_function(name))
            stack.enter_context(times.timing(tuple(run.regions)))
            yield

    def _update_window(self, run: Run) -> None:
        options, gpu = self.options, run.device.type == "cuda"
        if not self.window[0] <= run.step <= self.window[1]:
            self._close_window(run)
        elif self.times is None and run.ranks.rank in options.ranks:
            self.times = RegionTimes(run.device)
            if self.under_nsys and gpu:
                torch.cuda.profiler.start()
            # CUDA serves one profiler at a time.
            if options.trace and not self.under_nsys:
                activities = [ProfilerActivity.CPU]
                if gpu:
                    activities.append(ProfilerActivity.CUDA)
                self.recording = profile(
                    activities=activities,
                    record_shapes=options.shapes,
                    with_stack=options.stacks,
                    with_flops=options.flops,
                )
                self.recording.start()

    def _close_window(self, run: Run) -> None:
        if self.times is None:
            return
        rows, recording = self.times.rows(), self.recording
        self.times = self.recording = None
        if self.under_nsys and run.device.type == "cuda":
            torch.cuda.profiler.stop()
        if recording:
            recording.stop()
        table = region_table(rows) if rows else f"no region matches {self.options.regions}"
        try:
            self._write(run, recording, rows, table)
        except OSError as error:
            run.note(f"{table}\nwarning: the profile's files are lost: {error}")
        else:
            run.note(f"{table}\nthe profile is in {run.directory / FOLDER}")

    def _write(self, run: Run, recording: Any, rows: list[dict[str, Any]], table: str) -> None:
        folder, rank = run.directory / FOLDER, f"rank{run.ranks.rank}"
        folder.mkdir(exist_ok=True)
        write_file(folder / f"regions_{rank}.json", json.dumps(rows))
        write_file(folder / f"regions_{rank}.txt", table + "\n")
        if not recording:
            return
        _write_trace(recording, folder / f"trace_{rank}.json")
        if self.options.shapes or self.options.flops:
            operators = recording.key_averages(group_by_input_shape=self.options.shapes)
            by = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
            write_file(folder / f"operators_{rank}.txt", operators.table(by, row_limit=60))


def _write_trace(recording: Any, path: Path) -> None:
    with writing(path) as draft:
        recording.export_chrome_trace(str(draft))
        if not draft.exists():  # PyTorch only logs a failure, and leaves a temporary file
            Path(f"{draft}.tmp").unlink(missing_ok=True)
            raise OSError(f"PyTorch could not write {path}")
