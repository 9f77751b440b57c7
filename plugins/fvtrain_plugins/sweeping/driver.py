"""The stages of a sweep: check all runs, write their tasks, and then run or queue those.

Whatever builds a run does so in a worker, so that this process stays fit to be forked.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fvtrain import UsageError
from fvtrain.system.outputs import claimed, make_folder
from fvtrain_plugins.launch import slurm
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.checks import Checked, check_trials
from fvtrain_plugins.sweeping.design import Design
from fvtrain_plugins.sweeping.local import LocalSweep, Slots, find_slots
from fvtrain_plugins.sweeping.options import SweepOptions
from fvtrain_plugins.sweeping.summary import SweepResult, report_command, summarise
from fvtrain_plugins.sweeping.task import write_task
from fvtrain_plugins.sweeping.workers import in_worker

if TYPE_CHECKING:
    from fvtrain_plugins.sweeping.array import Array


def carry_out(design: Design, options: SweepOptions) -> SweepResult:
    shown = (options.output or design.default_folder()).expanduser()
    folder = shown.resolve()
    with ExitStack() as stack:
        # A sweep that is refused makes no folder, so a new one is claimed after the checks.
        if is_claimed := folder.exists() and not options.dry_run:
            stack.enter_context(claimed(folder))
        sweep, folders = design.placed_in(folder)
        (runs, place), imported = in_worker(partial(_check, design, folders, options))
        where = f", {place}" if isinstance(place, Slots) else ""
        print(f"{design}, in {shown}\n{len(runs)} to do{where}", flush=True)
        if options.dry_run:
            outcomes = _outcomes(folders)
            print("\n".join(f"  {run.name}: {state}" for run, (state, _) in outcomes.items()))
            if place and not isinstance(place, Slots):
                print(place)
            return SweepResult(shown, outcomes)
        if not is_claimed:
            stack.enter_context(claimed(folder))
            if record.is_sweep(folder):
                raise UsageError(f"another sweep has just begun in {folder}")
        record.write(folder, sweep)
        if place is None:
            return summarise(shown, _outcomes(folders), 0)
        if isinstance(place, Slots):
            local = LocalSweep(runs, place)
            local.warm_up(imported)
            in_worker(partial(_write_tasks, runs, options, place.threads))
            local.run()
            return summarise(shown, _outcomes(folders) | local.outcomes, local.stop_signal)
        in_worker(partial(_write_tasks, runs, options, None))
        job = place.submit()
    print(f"submitted array {job}; each run's logs will be in its slurm/")
    print(f"to save and stop it: scancel --batch --signal=TERM {job}")
    print(f"for the table: {report_command(shown)}")
    return SweepResult(shown, _outcomes(folders))


def _check(
    design: Design, folders: list[Path], options: SweepOptions
) -> tuple[list[Checked], Slots | Array | None]:
    """Return the runs that have work left, and where they will do it."""
    runs = [run for run in check_trials(design.trials, folders, options) if not run.is_settled]
    if not runs:
        return runs, None
    if options.slurm:
        from fvtrain_plugins.sweeping.array import Array  # late, as planning is slow to import

        return runs, Array(runs, folders[0].parent, options.slurm, options.jobs)
    return runs, find_slots(runs, options)


def _write_tasks(runs: list[Checked], options: SweepOptions, threads: int | None) -> None:
    waits = bool(options.slurm and slurm.has_dependency(options.slurm.sbatch_options))
    for run in runs:
        make_folder(run.folder)
        write_task(run, options.world, waits=waits, threads=threads)


def _outcomes(folders: list[Path]) -> dict[Path, record.Outcome]:
    return {folder: record.outcome_of(folder) for folder in folders}
