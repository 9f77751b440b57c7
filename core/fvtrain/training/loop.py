"""A training run from start to end."""

import gc
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from fvtrain.config.recipe import Recipe
from fvtrain.config.settings import Resume
from fvtrain.errors import UsageError, listed
from fvtrain.formats import rotation
from fvtrain.formats.checkpoint import FINAL, Checkpoint
from fvtrain.parallel.devices import deterministic_kernels, host_peak_bytes, refuse_idle_gpus
from fvtrain.run import Run
from fvtrain.system import leases, signals
from fvtrain.training import console, folder
from fvtrain.training.dependencies import copy_dependencies
from fvtrain.training.resume import newest_checkpoint, restore
from fvtrain.training.saving import Saver
from fvtrain.training.step import train_step
from fvtrain.training.stored_recipe import resumed
from fvtrain.training.threads import threads_for, using_threads

IDLE_STEPS = 100  # by then, even an expert with a small share has had an update


def train(
    recipe: Recipe,
    output: str | Path,
    *,
    resume: Resume = False,
    stop_after: int | None = None,
    allow_changes: bool = False,
) -> Run:
    """Train into the folder `output`. With `resume="auto"`, resume if it has a checkpoint."""
    if resume not in (True, False, "auto"):
        raise UsageError(f"resume must be True, False or 'auto', not {resume!r}")
    directory = Path(output).expanduser().resolve()
    # A resumed run is checked later, once the checkpoint that replaces its weights is known.
    is_new = resume is False or not Checkpoint.all_in(directory)
    run = Run(recipe, directory=directory, check=is_new)
    refuse_idle_gpus(run.settings.run.device)
    folder.check_stop(run, stop_after)
    with ExitStack() as stack:
        stack.callback(leases.release_all)
        if run.ranks.world > 1:
            run.ranks.connect()
        if run.ranks.on_main(lambda: folder.claim(run, resume, stack)):
            run = resumed(run, newest_checkpoint(directory, run.ranks), allow_changes)
            if is_finished(run):
                run.ranks.on_main(lambda: rotation.point_latest(directory))
                run.note(f"{run.directory} is finished; nothing to do")
                return run

        def teardown(_: object, error: BaseException | None, __: object) -> None:
            run.call("teardown", error=error)

        stack.enter_context(_stopping_on_signals(run))
        stack.push(teardown)
        if run.settings.run.deterministic:
            stack.enter_context(deterministic_kernels())
        _load(run)
        stack.enter_context(using_threads(threads_for(run)))
        saver = _start(run)
        stack.callback(saver.close)  # even after an error, the folder stays locked until it is done
        steps = run.settings.run.steps
        _train_until(run, saver, end=min(stop_after or steps, steps))
        _finish(run)
    return run


def is_finished(run: Run) -> bool:
    """Whether the checkpoint that `run` resumes leaves it nothing to do."""
    if run.resuming is None:
        return False
    at_the_end = run.resuming.state["student_step"] == run.settings.run.steps
    return bool(at_the_end and run.resuming.path.name == FINAL)


def _load(run: Run) -> None:
    run.seed_torch()
    run.call("setup")
    if empty := [f"'{name}'" for name, role in run.roles.items() if not role.is_loaded]:
        raise UsageError(f"the role {listed(empty)} was declared, but no plugin loaded it in setup")


def _start(run: Run) -> Saver:
    if run.resuming:
        with run.region("restore"):
            restore(run, run.resuming)
        name = f"checkpoint_step_{run.step:05d}"
        run.ranks.on_main(lambda: rotation.rename_newest(run.directory, name))
        run.note(f"resumed after step {run.step}")
    run.ranks.on_main(lambda: folder.write_config(run))
    if run.settings.checkpoint.enabled:
        copy_dependencies(run)
    leases.release_all()
    if run.is_main:
        console.print_summary(run)
    run.call("on_start")
    saver = Saver(run)
    run.ranks.on_main(saver.tidy)
    return saver


def _train_until(run: Run, saver: Saver, end: int) -> None:
    options = run.settings.run
    stopping = False
    with console.progress(run) as show, _manual_collection(options.gc_every > 0):
        while run.step < end and not stopping:
            started = time.perf_counter()
            voted_to_stop = train_step(run)
            stopping = voted_to_stop or run.step == end
            run.metrics["step_time_s"] = time.perf_counter() - started
            run.metrics |= {name: size / 2**30 for name, size in _peak_bytes(run.device).items()}
            run.call("after_step")
            is_first_or_last = run.step in (1, options.steps)
            logged = _is_due(run, options.log_every) or is_first_or_last or run.log_requested
            if logged:
                run.call("log_metrics", metrics=run.metrics)
            show(logged)
            if run.step == min(IDLE_STEPS, options.steps):
                _warn_of_idle_roles(run)
            saver.wait(block=False)
            if run.settings.checkpoint.enabled:
                _save_what_is_due(run, saver, stopping=stopping, as_planned=run.step == end)
            run.log_requested = run.save_requested = False
            if _is_due(run, options.gc_every):
                gc.collect()
    saver.wait()


def _is_due(run: Run, every: int) -> bool:
    return every > 0 and run.step % every == 0


def _save_what_is_due(run: Run, saver: Saver, *, stopping: bool, as_planned: bool) -> None:
    options = run.settings.checkpoint
    if _is_due(run, options.weights_every):
        saver.save(resumable=False, last=stopping)
    if _is_due(run, options.every) or stopping or run.save_requested:
        # After a signal there may be little time, so only a planned end gets whole files.
        saver.save(resumable=True, whole=as_planned, last=stopping)


def _warn_of_idle_roles(run: Run) -> None:
    for role in run.roles.values():
        if role.trainable and not role.updates:
            rule = f"; only a {role.learns_in}_loss trains it" if role.learns_in else ""
            run.note(f"warning: role '{role.name}' has had no update in {run.step} steps{rule}")


def _finish(run: Run) -> None:
    saving = run.settings.checkpoint.enabled
    if run.step < run.settings.run.steps:
        if saving:
            how = f"continue with --resume, or `fvtrain resume {run.directory}`"
        else:
            how = "saving is off, so nothing was saved"
        run.note(f"stopped after step {run.step}; {how}")
    else:
        # The renaming comes last, so that a job killed during on_finish repeats it on resuming.
        run.call("on_finish")
        if saving and run.is_main:
            newest = Checkpoint.at(run.directory)
            if newest.in_shards:  # run.steps was lowered to the step of a periodic save
                newest.consolidate()
            rotation.rename_newest(run.directory, FINAL)
    run.ranks.gather(None)


def _peak_bytes(device: torch.device) -> dict[str, int]:
    """Peak memory by metric name. On a GPU, reserved minus allocated shows fragmentation."""
    if device.type == "cuda":
        return {
            "peak_memory_gib": torch.cuda.max_memory_allocated(device),
            "peak_reserved_gib": torch.cuda.max_memory_reserved(device),
        }
    return {"peak_memory_gib": host_peak_bytes()}


@contextmanager
def _manual_collection(enabled: bool) -> Iterator[None]:
    """Switch off automatic garbage collection: one rank that collects makes all others wait."""
    was_automatic = gc.isenabled()
    if enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_automatic:
            gc.enable()


def _stopping_on_signals(run: Run) -> AbstractContextManager[None]:
    def request_stop(number: int, frame: object) -> None:
        if number == signal.SIGINT and run.stop_requested:
            raise KeyboardInterrupt
        run.stop_requested = True
        run.stop_signal = number

    return signals.handling_stop_signals(request_stop)
