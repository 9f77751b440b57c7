"""A run's summary and progress on the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn

from fvtrain.run import Run
from fvtrain.system.progress import progress_bar


def print_summary(run: Run) -> None:
    options, ranks = run.settings.run, run.ranks
    place = run.device.type
    if place == "cpu":
        place = f"cpu (threads: {torch.get_num_threads()})"
    print(f"{run.recipe.name}: {options.steps} steps on {place}, into {run.directory}")
    for role in run.roles.values():
        total = sum(parameter.numel() for parameter in role.module.parameters())
        trained = sum(parameter.numel() for parameter in role.parameters.values())
        state = f"{trained:,} trainable" if trained else "frozen"
        print(f"  {role.name:<13} {total:>14,} parameters, {state}")
    print(
        f"  batch {options.global_batch} = micro-batch {run.micro_batch} × accumulation "
        f"{run.accumulation_steps} × data ranks {ranks.data_ranks}; replicate {ranks.replicate} × "
        f"shard {ranks.shard} × sequence {ranks.sequence}",
        flush=True,
    )


@contextmanager
def progress(run: Run) -> Iterator[Callable[[bool], None]]:
    """Yield what to call after each step: a bar on a terminal, else a line per logged step."""
    total = run.settings.run.steps
    live = run.is_main and sys.stdout.isatty()
    columns = BarColumn(bar_width=16), MofNCompleteColumn(), TextColumn("{task.description}")
    pace = 0.0  # seconds a step, as a moving average
    second_step = run.step + 2  # the average starts there, as the first step compiles kernels

    def show(logged: bool) -> None:
        nonlocal pace
        if run.step > second_step:
            pace += 0.1 * (run.metrics["step_time_s"] - pace)
        else:
            pace = run.metrics["step_time_s"]
        losses = "  ".join(
            f"{name} {run.metrics[name]:.4g}" for name in run.loss_names if name in run.metrics
        )
        left = timedelta(seconds=round(min(pace * (total - run.step), 1e12)))
        text = f"{losses}  {pace:.2f} s/step  {left} left"
        if live:
            update_bar(completed=run.step, description=text)
        elif logged and run.is_main:
            print(f"step {run.step}/{total}  {text}", flush=True)

    with progress_bar("", total, shown=live, done=run.step, columns=columns) as update_bar:
        yield show
