"""How many CPU threads a run takes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fvtrain.run import Run

# With fewer parameters each, threads wait for each other longer than they work. On a busy machine,
# every operator would then wait for whichever thread has just lost its core.
PARAMETERS_PER_THREAD = 2_000_000


def threads_for(run: Run) -> int:
    """The thread count, from model sizes and never from the machine's load, so results repeat."""
    if run.settings.run.threads:
        return run.settings.run.threads
    available = torch.get_num_threads()
    if "OMP_NUM_THREADS" in os.environ or run.device.type != "cpu":
        return available
    sizes = (sum(p.numel() for p in role.module.parameters()) for role in run.roles.values())
    return max(1, min(available, max(sizes, default=0) // PARAMETERS_PER_THREAD))


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Set torch's thread count for a while. None leaves it unchanged."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
