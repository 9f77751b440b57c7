"""A training run from start to end."""

import gc
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from fvtrain import console, folder
from fvtrain.changes import changes
from fvtrain.checkpoint import FINAL, Checkpoint
from fvtrain.errors import UsageError
from fvtrain.recipe import Recipe
from fvtrain.resume import newest_checkpoint, restore
from fvtrain.run import Run
from fvtrain.saving import Saver
from fvtrain.step import train_step

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def train(
    recipe: Recipe,
    output: str | Path,
    *,
    resume: bool | None = False,
    stop_after: int | None = None,
    allow_changes: bool = False,
) -> Run:
    """Train into the folder `output`. With `resume=None`, resume only if there is a checkpoint."""
    run = Run(recipe)
    run.directory = Path(output).expanduser().resolve()
    if stop_after is not None and not run.settings.checkpoint.enabled:
        raise UsageError("--stop-after saves a checkpoint, but checkpoint.enabled is false")
    with ExitStack() as held:
        if run.ranks.world > 1:
            run.ranks.connect()
        checkpoint = None
        if run.ranks.on_main(lambda: folder.claim(run, resume, held)):
            checkpoint = _checkpoint_to_resume(run, allow_changes)
            if (
                checkpoint.path.name == FINAL
                and checkpoint.state["student_step"] == run.settings.run.steps
            ):
                run.ranks.on_main(Saver(run).point_latest)
                run.note(f"{run.directory} is finished; nothing to do")
                return run
        held.enter_context(_stopping_on_signals(run))
        held.push(lambda _, error, __: run.call("teardown", error=error) and None)
        saver = _start(run, checkpoint)
        held.callback(saver.wait)  # even after an error, the folder stays locked until it is done
        _train_until(run, saver, min(stop_after or sys.maxsize, run.settings.run.steps))
        _finish(run, saver)
    return run


def _checkpoint_to_resume(run: Run, allow_changes: bool) -> Checkpoint:
    checkpoint = newest_checkpoint(run)
    if checkpoint.state["student_step"] > run.settings.run.steps:
        raise UsageError(f"{checkpoint.path} is past run.steps = {run.settings.run.steps}")
    if changed := changes(run, checkpoint.state):
        report = "\n".join(
            [f"the recipe or its data has changed since {checkpoint.path}:", *changed]
        )
        if not allow_changes:
            raise UsageError(f"{report}\nUndo that, or pass --allow-changes to go on with it")
        run.note(report)
    return checkpoint


def _start(run: Run, checkpoint: Checkpoint | None) -> Saver:
    if run.device.type == "cuda":
        torch.set_float32_matmul_precision("high" if run.settings.precision.tf32 else "highest")
    run.seed_torch()
    run.call("setup")
    for name in (name for name, role in run.roles.items() if not hasattr(role, "module")):
        raise UsageError(f"the role '{name}' was declared, but no plugin loaded it in setup")
    saver = Saver(run)
    if checkpoint:
        with run.region("restore"):
            restore(run, checkpoint)
        run.ranks.on_main(lambda: saver.rename_newest(f"checkpoint_step_{run.step:05d}"))
        run.note(f"resumed after step {run.step}")
    if run.is_main:
        folder.write_config(run)
        console.print_summary(run)
    run.call("on_start")
    return saver


def _train_until(run: Run, saver: Saver, last: int) -> None:
    options, saving = run.settings.run, run.settings.checkpoint

    def due(every: int) -> bool:
        return every > 0 and run.step % every == 0

    with console.progress(run) as show, _manual_collection(options.gc_every > 0):
        while run.step < last:
            started = time.perf_counter()
            if train_step(run):
                last = run.step
            run.metrics["step_time_s"] = time.perf_counter() - started
            run.metrics["peak_memory_gib"] = _peak_bytes(run.device) / 2**30
            run.call("after_step")
            logged = due(options.log_every) or run.step in (1, options.steps) or run.log_requested
            if logged:
                run.call("log_metrics", metrics=run.metrics)
            show(logged)
            saver.wait(block=False)
            if saving.enabled and due(saving.weights_every):
                saver.save(resumable=False)
            if saving.enabled and (due(saving.every) or run.step == last or run.save_requested):
                saver.save(resumable=True)
            run.log_requested = run.save_requested = False
            if due(options.gc_every):
                gc.collect()
    saver.wait()


def _finish(run: Run, saver: Saver) -> None:
    saving = run.settings.checkpoint.enabled
    if run.step < run.settings.run.steps:
        how = "continue with --resume" if saving else "saving is off, so nothing was saved"
        run.note(f"stopped after step {run.step}; {how}")
    else:
        # The name comes last, so that a job killed during on_finish does it again on resuming.
        run.call("on_finish")
        if saving:
            saver.rename_newest(FINAL)
    run.ranks.gather(None)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@contextmanager
def _manual_collection(wanted: bool) -> Iterator[None]:
    """A rank that collects garbage alone makes all the others wait."""
    was_automatic = gc.isenabled()
    if wanted:
        gc.disable()
    try:
        yield
    finally:
        if was_automatic:
            gc.enable()


@contextmanager
def _stopping_on_signals(run: Run) -> Iterator[None]:
    def request_stop(number: int, frame: object) -> None:
        if number == signal.SIGINT and run.stop_requested:
            raise KeyboardInterrupt
        run.stop_requested = True

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, request_stop) for n in STOP_SIGNALS if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
