"""The kernel's hooks. They run on all ranks, in recipe order; `docs/plugins.md` has examples."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from torch import Tensor

    from fvtrain import Batch, Blueprint, Download, Role, Run

hookimpl = pluggy.HookimplMarker("fvtrain")
hookspec = pluggy.HookspecMarker("fvtrain")


@hookspec
def configure(run: Run) -> None:
    """Declare roles. Nothing is loaded or written yet."""


@hookspec
def downloads(run: Run) -> list[Download] | None:
    """What `fvtrain fetch` must get. Without this hook, every `hf://` file in the options."""


@hookspec
def check(run: Run) -> dict[str, Any] | None:
    """Validate options and data. Returned facts are saved, and must hold again on a resume."""


@hookspec
def setup(run: Run) -> None:
    """Load models."""


@hookspec
def before_load(run: Run, role: Role, blueprint: Blueprint) -> None:
    """`role`'s model is about to be sharded and filled with `blueprint.weights`."""


@hookspec
def on_start(run: Run) -> None:
    """Training begins, or resumes after `run.step`."""


@hookspec
def before_step(run: Run) -> None:
    """Step `run.step`, counted from 1, begins."""


@hookspec(firstresult=True)
def update_size(run: Run, number: int) -> int | None:
    """How many samples the run's update `number`, from 0, has, if fewer than the global batch."""


@hookspec(firstresult=True)
def load_data(run: Run, batch: Batch) -> dict[str, Any] | None:
    """Supply `batch.data`, for `batch.positions`."""


@hookspec(firstresult=True)
def make_sample(run: Run, batch: Batch) -> Tensor | None:
    """Supply `batch.sample`."""


@hookspec
def critic_loss(run: Run, batch: Batch) -> dict[str, Tensor] | None:
    """Named terms of a critic update, each a mean over the micro-batch."""


@hookspec
def student_loss(run: Run, batch: Batch) -> dict[str, Tensor] | None:
    """Named terms of the student update, each a mean over the micro-batch."""


@hookspec
def after_optimizer(run: Run, role: Role) -> None:
    """`role` has just been updated."""


@hookspec
def on_weights_replaced(run: Run, role: Role) -> None:
    """`role` has taken other weights, from a checkpoint or through `run.use_weights`."""


@hookspec
def after_step(run: Run) -> None:
    """The step's updates are done. Add to `run.metrics` here."""


@hookspec
def log_metrics(run: Run, metrics: dict[str, Any]) -> None:
    """Record a step that is due for logging."""


@hookspec
def log_video(run: Run, name: str, path: Path, caption: str) -> None:
    """Record an mp4 file that belongs to `run.step`."""


@hookspec
def around_region(run: Run, name: str) -> AbstractContextManager[object] | None:
    """A context manager to enter for the region `name`, the last of `run.regions`."""


@hookspec
def on_save(run: Run, directory: Path) -> None:
    """Files written to `directory` become part of the checkpoint, as does `run.save_as`."""


@hookspec
def state_dict(run: Run) -> dict[str, Any] | None:
    """What a resume needs: tensors and JSON values by name, sharded or equal on all ranks."""


@hookspec
def load_state_dict(run: Run, state: dict[str, Any]) -> None:
    """Restore what this plugin's `state_dict` returned."""


@hookspec
def on_finish(run: Run) -> None:
    """The last step is done and saved."""


@hookspec
def teardown(run: Run, error: BaseException | None) -> None:
    """The process is leaving the run, for whatever reason."""
