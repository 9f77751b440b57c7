"""`--nsys`: each rank that the profiler names restarts itself under Nsight Systems."""

import os
import shutil
import sys
from pathlib import Path

from fvtrain import Recipe, UsageError
from fvtrain.plugins.loading import load_plugins
from fvtrain.system.job_environment import rank_and_world

UNDER_NSYS = "FVTRAIN_UNDER_NSYS"


def profiled_ranks(recipe: Recipe) -> list[int]:
    profiler = load_plugins(recipe).get("profiler")
    if profiler is None:
        raise UsageError("--nsys needs the profiler: --set 'plugins.profiler.steps=[2, 3]'")
    return list(profiler.table["ranks"])


def wrap(recipe: Recipe, output: Path) -> None:
    """Replace this process by nsys, unless its rank is not profiled or is under nsys already."""
    rank, _ = rank_and_world()
    if rank not in profiled_ranks(recipe) or os.environ.get(UNDER_NSYS):
        return
    nsys = shutil.which("nsys")
    if nsys is None:
        raise UsageError("--nsys needs Nsight Systems, but nsys is not on the PATH")
    report = output.expanduser().resolve() / "profile" / f"nsys_rank{rank}"
    report.parent.mkdir(parents=True, exist_ok=True)
    window = ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
    command = [nsys, "profile", "--trace=cuda,nvtx", *window, "--force-overwrite=true"]
    this_command = [sys.executable, *sys.orig_argv[1:]]
    os.execve(nsys, [*command, f"--output={report}", *this_command], os.environ | {UNDER_NSYS: "1"})
