"""One step: the critic's updates, then the student's."""

import math

import torch
from torch import Tensor

from fvtrain.batch import Batch
from fvtrain.errors import RunError, UsageError
from fvtrain.run import Run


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
            _update(run, "critic_loss", batches, readings)
    with run.region("student_update"):
        stop = _update(run, "student_loss", student_phase, readings)

    for name in readings.keys() & run.metrics.keys():
        raise UsageError(f"'{name}' names both a loss term and another metric")
    run.metrics |= {name: sum(values) / len(values) for name, values in readings.items()}
    for role in (role for role in run.roles.values() if role.trainable):
        run.metrics.setdefault(f"{role.name}_grad_norm", 0.0)
        run.metrics.setdefault(f"{role.name}_step", role.updates)
        for group, rate in role.learning_rates().items():
            run.metrics[f"lr_{role.name}" + ("" if group == "default" else f"_{group}")] = rate
    return stop


def _update(run: Run, hook: str, batches: list[Batch], readings: dict[str, list[float]]) -> bool:
    means: dict[str, Tensor | float] = {}
    for batch in batches:
        with run.region("micro_batch"):
            logged = _backward(run, hook, batch, 1 / len(batches))
        for name, value in logged.items():
            means[name] = means.get(name, 0.0) + value / (len(batches) * run.ranks.world)

    learning = {role: found for role in run.roles.values() if (found := role.local_gradients())}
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


def _backward(run: Run, hook: str, batch: Batch, weight: float) -> dict[str, Tensor | float]:
    results = run.call(hook, batch=batch)
    terms = {name: term for result in results for name, term in result.items()}
    names = [name for result in (*results, batch.metrics) for name in result]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UsageError(f"{hook}: more than one term or metric is named {sorted(repeated)}")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            raise UsageError(f"{hook}: the term '{name}' must be a scalar tensor")
    run.loss_names |= dict.fromkeys(terms)
    if live := [term for term in terms.values() if term.requires_grad]:
        with run.region("backward"):
            torch.autograd.backward(torch.stack(live).sum() * weight)
    batch.release()
    logged: dict[str, Tensor | float] = {**terms, **batch.metrics}
    return {name: v.detach() if isinstance(v, Tensor) else v for name, v in logged.items()}


def _scalar(run: Run, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(run.device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=run.device)


def _skip(run: Run, broken: list[str]) -> None:
    problem = f"non-finite gradient in role {', '.join(broken)} at step {run.step}"
    allowed = run.settings.run.skip_nonfinite
    if run.skipped_updates >= allowed:
        raise RunError(f"{problem}; it was not applied (run.skip_nonfinite is {allowed})")
    run.skipped_updates += 1
    run.note(f"{problem}: update skipped ({run.skipped_updates} of {allowed} allowed)")
    for role in (role for role in run.roles.values() if role.trainable):
        role.optimizer.zero_grad()
