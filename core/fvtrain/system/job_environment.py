"""This process's place in a job, from the variables that torchrun and `--nproc` set."""

import os


def rank_and_world() -> tuple[int, int]:
    """Return this process's rank and the job's size: 0 and 1 outside a job."""
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
