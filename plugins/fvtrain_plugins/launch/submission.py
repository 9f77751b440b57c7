"""What a user asks of `fvtrain submit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fvtrain import UsageError


@dataclass(frozen=True, kw_only=True)
class Submission:
    source: str | None  # a recipe or a run folder. `doctor` may have none, to check the nodes
    nodes: int
    gpus_per_node: int
    doctor: bool = False  # queue `fvtrain doctor` in place of training
    resume: bool = False  # `source` is a run folder
    overrides: Sequence[str] = ()
    overlays: Sequence[str] = ()
    output: Path | None = None
    plan: bool = True  # refuse a job that would not fit
    device: str | None = None  # the GPU to plan for. Unset: the one that Slurm names
    memory: float | None = None  # that GPU's GiB
    stop_after: int | None = None
    allow_changes: bool = False
    nsys: bool = False
    sbatch_options: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.doctor and self.training_flags():
            raise UsageError("doctor takes no --stop-after, --allow-changes or --nsys")
        if self.resume and (self.overlays or self.output):
            raise UsageError(f"{self.source} is a run, which takes no --output or --overlay")
        if not self.source and (self.recipe_flags() or self.device or self.memory or not self.plan):
            raise UsageError(
                "with no RECIPE, doctor takes only --nodes, --gpus-per-node, --output and --dry-run"
            )

    @property
    def world(self) -> int:
        return self.nodes * self.gpus_per_node

    def recipe_flags(self) -> list[str]:
        overrides = (f"--unset={o[1:]}" if o[0] == "!" else f"--set={o}" for o in self.overrides)
        return [*(f"--overlay={overlay}" for overlay in self.overlays), *overrides]

    def training_flags(self) -> list[str]:
        flags = {
            f"--stop-after={self.stop_after}": self.stop_after,
            "--allow-changes": self.allow_changes,
            "--nsys": self.nsys,
        }
        return [flag for flag, is_set in flags.items() if is_set]
