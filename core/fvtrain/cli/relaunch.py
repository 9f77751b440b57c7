"""`--nproc`, for every command that has it."""

import os

from fvtrain.errors import UsageError
from fvtrain.system.job_environment import rank_and_world


class Relaunched(Exception):
    """The command has run in other processes, and ends with their exit status."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def relaunch_on_ranks(arguments: list[str], count: int) -> None:
    """Run `fvtrain ARGUMENTS` on `count` ranks. The launching process raises `Relaunched`."""
    if count > 1 and "RANK" not in os.environ:
        from fvtrain.system.installed import entry_points  # late, as in `fvtrain.cli`

        launch = entry_points(group="fvtrain.launchers")["local"].load()
        raise Relaunched(launch(arguments, count))
    _, world = rank_and_world()
    if count not in (1, world):
        raise UsageError("--nproc starts ranks itself; leave it out under torchrun or srun")
