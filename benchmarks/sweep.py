"""Times a sweep of sixteen short runs against a shell loop that does the same work.

The loop trains each run with `fvtrain RECIPE`, and scores it with `fvtrain eval`. A sweep with
--no-eval is set against the loop's training alone.
"""

import os
import resource
import subprocess
import sys
import time
from argparse import ArgumentParser
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

RATES, SEEDS = ("1e-4", "2e-4", "5e-4", "1e-3"), 4


def timed(*arguments: object) -> tuple[float, float]:
    """Return the wall and CPU seconds of one fvtrain command, with all its processes."""

    def cpu() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    began, used = time.perf_counter(), cpu()
    command = [sys.executable, "-m", "fvtrain", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began, cpu() - used


def total(times: list[tuple[float, float]]) -> tuple[float, float]:
    return sum(wall for wall, _ in times), sum(cpu for _, cpu in times)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="dmd")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    recipe = [options.recipe, f"--set=run.steps={options.steps}"]
    grid = ["sweep", *recipe, f"--grid=roles.student.lr={','.join(RATES)}", f"--seeds={SEEDS}"]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        timed("sweep", *recipe, "--output", folder / "warm")  # fills the caches of files
        training, scoring = [], []
        for rate, seed in product(RATES, range(SEEDS)):
            run = folder / f"{rate}_{seed}"
            point = f"--set=roles.student.lr={rate}", f"--set=run.seed={seed}"
            training.append(timed(*recipe, *point, "--output", run))
            scoring.append(timed("eval", run))
        loops = {"train and score": total(training + scoring), "train": total(training)}
        for name, (wall, cpu) in loops.items():
            print(f"loop, {name}: {wall:.0f} s, CPU {cpu:.0f} s")
        for number, flags in enumerate(([], ["--jobs=1"], ["--no-eval", "--jobs=1"])):
            wall, cpu = timed(*grid, *flags, "--output", folder / f"sweep_{number}")
            label = " ".join(["sweep", *flags])
            print(f"{label} on {os.cpu_count()} cores: {wall:.0f} s, CPU {cpu:.0f} s")
            for name, (loop_wall, loop_cpu) in loops.items():
                if name == "train" or "--no-eval" not in flags:
                    print(
                        f"  of the loop, {name}: {wall / loop_wall:.2f}, CPU {cpu / loop_cpu:.2f}"
                    )


if __name__ == "__main__":
    main()
