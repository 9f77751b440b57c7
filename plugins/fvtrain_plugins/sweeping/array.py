"""Queues a sweep's runs as one Slurm array, whose tasks save and requeue as `submit`'s jobs do."""

import os
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fvtrain import UsageError, write_file
from fvtrain.config.recipe import walk
from fvtrain.system.outputs import make_folder
from fvtrain_plugins.data.digests import json_sha256
from fvtrain_plugins.launch import slurm
from fvtrain_plugins.launch.submission import Submission
from fvtrain_plugins.launch.submit import plan_job
from fvtrain_plugins.sweeping.checks import Checked
from fvtrain_plugins.sweeping.grid import identity
from fvtrain_plugins.sweeping.options import TASK_COMMAND

# Runs that differ only in these need the same memory, so one plan serves them all.
SAME_MEMORY = (
    "run.seed",
    *(f"roles.*.{key}" for key in ("lr", "betas", "eps", "weight_decay", "warmup", "schedule")),
)


class Array:
    """Making it plans the runs, and refuses those that would not fit. It writes nothing."""

    def __init__(
        self, runs: Sequence[Checked], folder: Path, submission: Submission, jobs: int | None
    ) -> None:
        options = submission.sbatch_options
        if slurm.value_of(options, "--array", "-a") is not None:
            raise UsageError("sweep sets --array itself; --jobs limits how many tasks run at once")
        nodes = slurm.Nodes.with_gpus(submission.gpus_per_node, options)
        tasks = f"--array=0-{len(runs) - 1}" + (f"%{jobs}" if jobs else "")
        name = f"{runs[0].recipe.name}_sweep"
        job = slurm.Job(name, submission.nodes, submission.gpus_per_node, [tasks, *options], folder)
        self.runs, self.logs = runs, job.logs
        self.listing = job.logs / f"runs_{json_sha256([str(run.folder) for run in runs])[:12]}"
        # The script adds each task's --output.
        job.arguments = [f"FVTRAIN_RUNS={self.listing}", *TASK_COMMAND[:-1]]
        self.command = job.command(_plan(runs, submission, nodes), nodes)

    def __str__(self) -> str:
        return shlex.join(self.command)

    def submit(self) -> str:
        make_folder(self.logs)
        write_file(self.listing, b"".join(os.fsencode(run.folder) + b"\0" for run in self.runs))
        return slurm.sbatch(self.command)


def _plan(
    runs: Sequence[Checked], submission: Submission, nodes: slurm.Nodes | None
) -> float | None:
    """Let each run spend spare memory on speed, and return the most host GiB for each GPU."""
    plans: dict[str, tuple[float | None, list[str]]] = {}
    for run in runs:
        values = {".".join(key): value for key, value in walk(run.recipe.values)}
        shape = identity(
            {
                key: isinstance(value, dict) or value
                for key, value in values.items()
                if not any(fnmatchcase(key, pattern) for pattern in SAME_MEMORY)
            }
        )
        if shape not in plans:
            try:
                plans[shape] = plan_job(run.recipe, submission, nodes)
            except UsageError as error:
                raise UsageError(f"{run.folder.name}: {error}") from None
            if faster := plans[shape][1]:
                print(f"the runs like {run.folder.name} take that room: {', '.join(faster)}")
        for assignment in plans[shape][1]:
            run.recipe.override(assignment)
    needs = [host_gib for host_gib, _ in plans.values()]
    return None if None in needs else max(filter(None, needs), default=None)
