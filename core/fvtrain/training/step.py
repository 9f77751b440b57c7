"""One step: the critic's updates, then the student's."""

import math

import torch
from torch import Tensor

from fvtrain.batch import Batch
from fvtrain.errors import Diverged, UsageError, listed
from fvtrain.roles import sharding
from fvtrain.roles.role import Phase, Role
from fvtrain.run import LossHook, Run

LOSS_HOOKS: dict[Phase, LossHook] = {"critic": "critic_loss", "student": "student_loss"}


def train_step(run: Run) -> bool:
    """Advance `run` by a step and fill `run.metrics`. True if the ranks voted to stop."""
    run.step += 1
    run.seed_torch()
    run.metrics = {"student_step": run.step}
    run.call("before_step")
    *critic_phases, student_phase = run.batches(run.step)
    readings: dict[str, list[float]] = {}
    for batches in critic_phases:
        with run.region("critic_update"):
            _update(run, "critic", batches, readings)
    with run.region("student_update"):
        stop = _update(run, "student", student_phase, readings)

    if clashes := [f"'{name}'" for name in readings if name in run.metrics]:
        raise UsageError(f"{listed(clashes)} names both a loss term and another metric")
    run.metrics |= {name: sum(values) / len(values) for name, values in readings.items()}
    for role in _trainable(run):
        run.metrics.setdefault(f"{role.name}_grad_norm", 0.0)
        run.metrics.setdefault(f"{role.name}_step", role.updates)
        for group, rate in role.learning_rates().items():
            suffix = "" if group == "default" else f"_{group}"
            run.metrics[f"lr_{role.name}{suffix}"] = rate
    return stop


def _trainable(run: Run) -> list[Role]:
    return [role for role in run.roles.values() if role.trainable]


def _update(run: Run, phase: Phase, batches: list[Batch], readings: dict[str, list[float]]) -> bool:
    run.phase = phase
    with sharding.staying_gathered(run.roles.values()):
        means = _accumulate(run, batches)
    if run.ranks.reduces_once:
        sharding.average_over_replicas(_trainable(run), run.ranks)

    learning = {role: grads for role in run.roles.values() if (grads := role.local_gradients())}
    squares = [
        torch.stack(torch._foreach_norm(gradients)).double().square().sum() / run.ranks.replicate
        for gradients in learning.values()
    ]
    with run.region("read_metrics"):
        packed = [_scalar(run, value) for value in (run.stop_requested, *squares, *means.values())]
        votes, *sums = run.ranks.read_sum(torch.stack(packed))
    norms = {role: math.sqrt(square) for role, square in zip(learning, sums, strict=False)}
    values = dict(zip(means, sums[len(norms) :], strict=True))
    for name, reading in (values | {f"{r.name}_grad_norm": n for r, n in norms.items()}).items():
        readings.setdefault(name, []).append(reading)

    if broken := [role.name for role, norm in norms.items() if not math.isfinite(norm)]:
        _skip(run, broken)
        return votes > 0
    for role, gradients in learning.items():
        with run.region(f"{role.name}.optimizer"):
            role.update(gradients, norms[role])
        run.call("after_optimizer", role=role)
    return votes > 0


def _accumulate(run: Run, batches: list[Batch]) -> dict[str, Tensor | float]:
    """Accumulate the gradients, and return this rank's part of each logged mean."""
    means: dict[str, Tensor | float] = {}
    for batch in batches:
        # A sample weighs the same in every update, so a short update has a smaller gradient.
        samples = len(batch) * run.ranks.data_ranks
        share = 0.0 if batch.is_filler else 1.0
        with run.region("micro_batch"):
            logged = _backward(run, batch, share * samples / run.settings.run.global_batch)
        parts = batch.update_size * run.ranks.world / samples
        for name, value in logged.items():
            means[name] = means.get(name, 0.0) + share * value / parts
    return means


def _backward(run: Run, batch: Batch, weight: float) -> dict[str, Tensor | float]:
    hook = LOSS_HOOKS[run.phase]
    results = run.call(hook, batch=batch)
    terms = {name: term for result in results for name, term in result.items()}
    names = [name for result in results for name in result] + list(batch.metrics)
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UsageError(f"{hook}: more than one term or metric is named {sorted(repeated)}")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            raise UsageError(f"{hook}: the term '{name}' must be a scalar tensor")
    run.loss_names |= dict.fromkeys(terms)
    if live := [term for term in terms.values() if term.requires_grad]:
        with run.region("backward"), sharding.accumulating_on_host(_trainable(run), run.ranks):
            torch.autograd.backward(torch.stack(live).sum() * weight)
    batch.release()
    # Not `requires_grad = False`: FSDP chooses its dtypes once, from the flags at the first call.
    for role in _trainable(run):
        if not role.learns_from(run.phase):
            role.optimizer.zero_grad()
    logged: dict[str, Tensor | float] = {**terms, **batch.metrics}
    return {name: v.detach() if isinstance(v, Tensor) else v for name, v in logged.items()}


def _scalar(run: Run, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(run.device, torch.float64, non_blocking=True)
    return torch.full((), value, dtype=torch.float64, device=run.device)


def _skip(run: Run, broken: list[str]) -> None:
    problem = f"non-finite gradient in role {', '.join(broken)} at step {run.step}"
    allowed = run.settings.run.skip_nonfinite
    if run.skipped_updates >= allowed:
        raise Diverged(f"{problem}; it was not applied (run.skip_nonfinite is {allowed})")
    run.skipped_updates += 1
    run.note(f"{problem}: update skipped ({run.skipped_updates} of {allowed} allowed)")
    for role in _trainable(run):
        role.optimizer.zero_grad()
