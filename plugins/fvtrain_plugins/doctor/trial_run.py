"""A trial run: four steps of a recipe, with its true models and video size, under a probe."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import ClassVar

import torch
from torch import Tensor

from fvtrain import Recipe, Run, fingerprint, hookimpl, local
from fvtrain.config.settings import Settings
from fvtrain_plugins.api import EMA, ROLLOUT, trial_options
from fvtrain_plugins.performance.memory import measuring_peak
from fvtrain_plugins.performance.timing import synchronized_time
from fvtrain_plugins.planning.dry_run import worst_first
from fvtrain_plugins.planning.fake_step import pin_exit
from fvtrain_plugins.planning.layout import fit_layout
from fvtrain_plugins.planning.stand_ins import configured_run

# Two steps warm up. The third is timed and saved. The fourth gives the memory, and
# is repeated after the resume.
SAVED_STEP, LAST_STEP = 3, 4


def trial_recipe(recipe: Recipe, world: int) -> tuple[Recipe, list[str]]:
    """Return the trial's recipe, and the observers that it leaves out, such as online trackers."""
    trial, written = deepcopy(recipe), recipe.validate(Settings, recipe.values)
    fit_layout(trial, world)
    trial.override(f"run.steps={LAST_STEP}")
    trial.override(f"checkpoint={{enabled = true, every = {SAVED_STEP}, weights_every = 0}}")
    if micro_batch := written.run.micro_batch:
        # Every micro-batch after the second takes the same memory and time as that one.
        written_ranks = written.parallel.replicate * (written.parallel.shard or 1)
        micro_batches = 2 if written.run.global_batch > micro_batch * written_ranks else 1
        data_ranks = world // trial.validate(Settings, trial.values).parallel.sequence
        trial.override(f"run.global_batch={micro_batches * micro_batch * max(1, data_ranks)}")
    configured = configured_run(recipe)
    changes = trial_options.by_plugin(configured)
    observers = [name for name, plugin in configured.plugins.items() if plugin.kind == "observer"]
    left_out = [name for name in observers if name not in changes]
    changes |= {name: {"enabled": False} for name in left_out}
    trial.merge({"plugins": changes}, "doctor", Path.cwd())
    return trial, left_out


@dataclass
class Measurements:
    """What one start of the trial has measured on this rank."""

    begin_stage: Callable[[str], object] = lambda name: None
    step_seconds: float = 0.0
    step_peak_bytes: int = 0
    reserved_bytes: int = 0  # the GPU allocator's peak, validation included
    save_seconds: float = 0.0
    saved_state: str = ""  # a fingerprint of weights and optimizer state, after `SAVED_STEP`
    last_metrics: dict[str, float] = field(default_factory=dict)


class Preempted(Exception):
    """Ends the first start as a preemption would, one step after its checkpoint."""


def with_probe(trial: Recipe, measurements: Measurements) -> Recipe:
    probed = deepcopy(trial)
    probed.override("plugins.doctor={}")
    probed.classes["doctor"] = type("Probe", (Probe,), {"measurements": measurements})
    return probed


class Probe:
    kind = "observer"
    measurements: ClassVar[Measurements]

    def __init__(self) -> None:
        self._measuring = ExitStack()

    @hookimpl(tryfirst=True)
    def on_start(self, run: Run) -> None:
        if rollout := run.find(ROLLOUT):
            self._student_exits = rollout.student_exits
            self._exits = worst_first(run, [*rollout.exits, *rollout.student_exits])
        if run.resuming:
            self.measurements.saved_state = _state_fingerprint(run)
        else:
            self.measurements.begin_stage("training")

    @hookimpl(tryfirst=True)
    def before_step(self, run: Run) -> None:
        if rollout := run.find(ROLLOUT):
            # The worst exit is the one that `plan` sizes. The first step tries another path.
            pin_exit(rollout, self._student_exits, self._exits[-1 if run.step == 1 else 0])
        if run.step == LAST_STEP and not run.resuming:
            self._record_reserved(run)
            self._measuring.enter_context(self._measuring_memory(run))
        self._started = synchronized_time(run.device)

    @hookimpl(tryfirst=True)
    def after_step(self, run: Run) -> None:
        if run.step == SAVED_STEP:
            self.measurements.step_seconds = synchronized_time(run.device) - self._started
            self.measurements.saved_state = _state_fingerprint(run)
        if run.step < LAST_STEP:
            return
        self._measuring.close()
        names = [*run.loss_names, *(f"{name}_grad_norm" for name in run.roles)]
        self.measurements.last_metrics = {n: run.metrics[n] for n in names if n in run.metrics}
        if not run.resuming:
            self.measurements.begin_stage("save")
            raise Preempted

    @hookimpl
    def around_region(self, name: str) -> AbstractContextManager[None] | None:
        return self._timing_save() if name == "save" else None

    @hookimpl
    def teardown(self, run: Run) -> None:
        self._measuring.close()
        self._record_reserved(run)

    @contextmanager
    def _timing_save(self) -> Iterator[None]:
        started = perf_counter()
        yield
        self.measurements.save_seconds = perf_counter() - started

    @contextmanager
    def _measuring_memory(self, run: Run) -> Iterator[None]:
        with measuring_peak(run.device) as peak:
            held = _held_bytes(run)
            yield
        self.measurements.step_peak_bytes = held + peak.added_bytes

    def _record_reserved(self, run: Run) -> None:
        if run.device.type == "cuda":
            reserved = torch.cuda.max_memory_reserved(run.device)
            self.measurements.reserved_bytes = max(self.measurements.reserved_bytes, reserved)


def _learned_state(run: Run) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    ema = run.find(EMA)
    for role in (role for role in run.roles.values() if role.trainable):
        for name, weight in role.weights.items():
            slots = {"weight": weight, **role.optimizer.state.get(weight, {})}
            state |= {f"{role.name}/{name}/{slot}": value for slot, value in slots.items()}
        averages = ema.held_for(role) if ema else []
        state |= {f"{role.name}/ema/{number}": value for number, value in enumerate(averages)}
    return state


def _state_fingerprint(run: Run) -> str:
    return fingerprint(_learned_state(run), run.ranks)


def _held_bytes(run: Run) -> int:
    """Return the memory between steps. A CPU's allocator keeps no count, so add up tensors."""
    if run.device.type == "cuda":
        return torch.cuda.memory_allocated(run.device)
    weights = (weight for role in run.roles.values() for weight in role.module.parameters())
    return sum(local(tensor).nbytes for tensor in {*weights, *_learned_state(run).values()})
