"""How many CPU threads a run takes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fvtrain.run import Run

# With less for each, threads wait for each other longer than they work. On a busy machine, every
# operator would then wait for whichever thread has just lost its core.
PARAMETERS_PER_THREAD = 2_000_000


def threads_for(run: Run) -> int:
    """From sizes alone, and never from the machine's load, so that results repeat."""
    if run.settings.run.threads:
        return run.settings.run.threads
    offered = torch.get_num_threads()
    if "OMP_NUM_THREADS" in os.environ or run.device.type != "cpu":
        return offered
    sizes = (sum(p.numel() for p in role.module.parameters()) for role in run.roles.values())
    return max(1, min(offered, max(sizes, default=0) // PARAMETERS_PER_THREAD))


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """None leaves the count as it is."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
