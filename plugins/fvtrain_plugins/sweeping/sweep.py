"""`fvtrain sweep` as a function. It imports torch only once the grid has been read."""

import os

from fvtrain import UsageError
from fvtrain_plugins.launch import slurm
from fvtrain_plugins.sweeping.design import Design
from fvtrain_plugins.sweeping.options import SweepOptions
from fvtrain_plugins.sweeping.summary import SweepResult

# With this, a library that asks for a GPU as it is imported does not start CUDA before the forks.
WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"


def sweep(options: SweepOptions) -> SweepResult:
    """Train and score the runs, or queue them. It forks, so call it before computing anything."""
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
