"""The arguments of `sweep`, checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.evaluation.options import EvalOptions
from fvtrain_plugins.launch.submission import Submission

CPU_JOBS = 8  # at most, by default: each run needs its own memory
TASK_COMMAND = ("sweep", "--task", "--output")  # with a run's folder, trains and scores that run
BY_THE_JUDGE = EvalOptions(source="")  # if there is one


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """The flags of `fvtrain sweep`, whose help describes each."""

    recipe: str
    grid: Sequence[str] = ()  # each is KEY=V1,V2
    seeds: int | None = None
    overrides: Sequence[str] = ()
    overlays: Sequence[str] = ()
    output: Path | None = None
    scoring: EvalOptions | None = BY_THE_JUDGE  # each run takes the place of its `source`
    jobs: int | None = None
    nproc: int = 1
    slurm: Submission | None = None  # what each task of the array asks for
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.slurm and self.nproc > 1:
            raise UsageError("with --slurm, --nodes and --gpus-per-node give a run's ranks")

    @property
    def world(self) -> int:
        return self.slurm.world if self.slurm else self.nproc
