"""`fvtrain sweep` as a function. It imports torch only once the grid has been read."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fvtrain import RunError, UsageError
from fvtrain_plugins.launch import slurm
from fvtrain_plugins.sweeping.design import Design
from fvtrain_plugins.sweeping.options import SweepOptions
from fvtrain_plugins.sweeping.summary import SweepResult

# With this, a library that asks for a GPU as it is imported does not start CUDA before the forks.
WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"


def sweep(options: SweepOptions) -> SweepResult:
    """Train and score the runs, or queue them.

    It does so in a new process, as a fork of a program that has computed anything may hang.
    """
    with TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps(options))
        with subprocess.Popen([sys.executable, "-P", "-m", __name__, message]) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                process.terminate()  # the runs then save and stop
                process.wait()
                raise
        if process.returncode:
            raise RunError(f"the sweep has ended with status {process.returncode}")
        answer: SweepResult | Exception = pickle.loads(message.read_bytes())
    if isinstance(answer, Exception):
        raise answer
    return answer


def sweep_by_forking(options: SweepOptions) -> SweepResult:
    """As `sweep`, for a process that has done nothing else."""
    if "RANK" in os.environ:
        raise UsageError("sweep starts its own processes; use --nproc or --slurm, not torchrun")
    if options.slurm and not options.dry_run:
        slurm.require_sbatch()
    design = Design(options)
    was_set = WITHOUT_CUDA in os.environ
    os.environ.setdefault(WITHOUT_CUDA, "1")
    from fvtrain_plugins.sweeping.driver import carry_out

    if not was_set:
        del os.environ[WITHOUT_CUDA]
    return carry_out(design, options)


def _answer(message: Path) -> None:
    """Replace the options in `message` by the sweep's result."""
    answer: SweepResult | Exception
    try:
        answer = sweep_by_forking(pickle.loads(message.read_bytes()))
    except (UsageError, RunError, OSError) as error:
        answer = error
    message.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
