"""Runs a recipe's real step on fake tensors, at a few depths, and extends the result to all blocks.

FLOPs and the peak within any one region are both linear in a model's number of blocks.
"""

import gc
import math
import multiprocessing
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from fvtrain import Recipe, Role, Run, local, train_step
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.performance.meter import Meter
from fvtrain_plugins.performance.sketch import sketched
from fvtrain_plugins.sampling.plugin import sampler_of

# Figures by a key whose first part is "flops", "peak" or "state".
Figures = dict[tuple[Any, ...], float]


@dataclass
class Cost:
    flops: float  # per step and sample
    peak: float  # bytes on one rank
    state: dict[str, dict[str, float]]  # bytes on one rank, by role and kind


def workers() -> Executor:
    """Processes for dry runs, each of which forms a fake job of its own."""
    return ProcessPoolExecutor(min(4, os.cpu_count() or 1), multiprocessing.get_context("spawn"))


def dry_run(recipe: Recipe, world: int, pool: Executor, *, memory_only: bool = False) -> Cost:
    outline = Run(sketched(recipe, {}), world=world)
    depth_of = {
        expert.role: outline.services["family"].config(outline, expert.role)["num_layers"]
        for denoiser in Denoiser.all_of(outline)
        for expert in denoiser.experts
    }
    stride = math.lcm(*(role.options.recompute_every or 1 for role in depth_of))
    predictor = outline.services.get("predictor")
    predictor_blocks = len(predictor.options.source_blocks) if predictor else 0
    shallowest_cut = max(3, predictor_blocks) + 2 * stride - 1
    students = {depth for role, depth in depth_of.items() if role.kind == "student"}
    weights = _exit_weights(outline)
    last = max(weights)  # the exit that takes the most memory
    exits = [last] if memory_only else sorted(weights, reverse=True)

    def shallow(exit_step: int) -> dict[int, int]:
        # FSDP holds the most around a block that has neighbours on both sides.
        fewest = max(3 if exit_step == last else 1, predictor_blocks)
        fewest += -fewest % stride
        return {d: fewest if d > shallowest_cut else d for d in depth_of.values()}

    def measure(exit_step: int, deepened: int | None) -> Future[Figures]:
        depths = {d: n + stride * (d == deepened) for d, n in shallow(exit_step).items()}
        return pool.submit(_measure, recipe, world, depths, exit_step, exit_step == last)

    # What a block of any model but the student costs does not depend on the exit. A frozen one
    # adds only its weights to the memory, so the cheapest exit will do for it.
    cut = {depth for depth in depth_of.values() if depth > shallowest_cut}
    learners = students | {depth for role, depth in depth_of.items() if role.trainable}

    def measured_at(exit_step: int, depth: int) -> int:
        return exit_step if depth in students else last if depth in learners else exits[-1]

    jobs = {
        (exit_step, depth): measure(exit_step, depth)
        for exit_step in exits
        for depth in (None, *cut)
        if depth is None or measured_at(exit_step, depth) == exit_step
    }
    full: dict[int, Figures] = {}
    for exit_step in exits:
        full[exit_step] = figures = dict(jobs[exit_step, None].result())
        for depth in cut:
            at = measured_at(exit_step, depth)
            fewer, more = jobs[at, None].result(), jobs[at, depth].result()
            growth = {key: more[key] - fewer[key] for key in fewer}
            held = sum(size for key, size in growth.items() if key[0] == "state")
            for key in figures:
                by_weights = key[0] == "peak" and at != exit_step
                strides = (depth - shallow(exit_step)[depth]) / stride
                figures[key] += (held if by_weights else growth[key]) * strides

    state: dict[str, dict[str, float]] = {}
    for (area, *rest), value in full[last].items():
        if area == "state":
            state.setdefault(rest[0], {})[rest[1]] = value
    return Cost(
        sum(full[e]["flops", phase] * share for e in exits for phase, share in weights[e].items()),
        max(size for key, size in full[last].items() if key[0] == "peak"),
        state,
    )


def _exit_weights(run: Run) -> dict[int, dict[str, float]]:
    """The exits to run, each with its weight in the mean cost of either kind of update.

    Among exits that fall to the same network, cost is linear, so the first and last are enough.
    """
    rollout, sampler = run.services.get("rollout"), sampler_of(run).sampler
    if rollout is None:
        return {0: {"critic_update": 1, "student_update": 1}}

    def network(step: int) -> Any:
        return sampler.default_schedule[step], sampler.denoiser.at(sampler.timesteps[step])

    weights: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    draws = {"critic_update": rollout.exits, "student_update": rollout.student_exits}
    for phase, exits in draws.items():
        for _, found in groupby(exits, network):
            alike = list(found)
            first, last = alike[0], alike[-1]
            for step in alike:
                towards_last = (step - first) / max(1, last - first)
                weights[first][phase] += (1 - towards_last) / len(exits)
                weights[last][phase] += towards_last / len(exits)
    return weights


def _measure(
    recipe: Recipe, world: int, depths: Mapping[int, int], exit_step: int, for_memory: bool
) -> Figures:
    recipe, whole = sketched(recipe, depths), Run(sketched(recipe, depths), world=world)
    options, rollout = whole.settings.run, whole.services.get("rollout")
    # Critic updates that share no rollout are all alike, and so is every micro-batch but the first.
    shared = rollout and (
        (rollout.options.batch_critic and for_memory) or rollout.options.reuse > 1
    )
    updates = options.critic_updates if shared else min(1, options.critic_updates)
    samples = min(
        (1 + for_memory) * whole.micro_batch, options.global_batch // whole.ranks.data_ranks
    )
    recipe.values["run"] |= {
        "critic_updates": updates,
        "global_batch": samples * whole.ranks.data_ranks,
        "micro_batch": whole.micro_batch,
    }
    run = Run(recipe, world=world)
    if rollout := run.services.get("rollout"):
        rollout.exits = [exit_step]
        rollout.student_exits = [min(rollout.student_exits, key=lambda e: abs(e - exit_step))]
    with _fake_job(run) as meter:
        run.call("setup")
        figures = _make_state(run, meter)
        peaks, spent = _step(run, meter)
    per_sample = run.ranks.sequence / samples
    repeats = {"critic_update": options.critic_updates / max(1, updates), "student_update": 1}
    figures |= {("flops", phase): spent[phase] * n * per_sample for phase, n in repeats.items()}
    return figures | {("peak", *place): peak for place, peak in peaks.items()}


@contextmanager
def fake_tensors() -> Iterator[None]:
    mode, swap = FakeTensorMode(allow_non_fake_inputs=True), torch.utils.swap_tensors

    def swap_fakes(one: Tensor, other: Tensor) -> None:
        # `Module.to` swaps fake parameters, which the mode's own weak references would forbid.
        mode.fake_tensor_converter.tensor_memo.clear()
        swap(one, other)

    with mode, patch("torch.utils.swap_tensors", swap_fakes):
        yield


@contextmanager
def _fake_job(run: Run) -> Iterator[Meter]:
    dist.init_process_group("fake", rank=0, world_size=run.ranks.world, store=FakeStore())
    try:
        _ = run.ranks.mesh, run.ranks.sequence_group  # these read real tensors
        run.ranks.read_sum = lambda values: [0.0] * len(values)  # type: ignore[method-assign]
        run.is_main = False  # no notes
        with fake_tensors(), Meter() as meter:
            yield meter
    finally:
        dist.destroy_process_group()


def _make_state(run: Run, meter: Meter) -> Figures:
    """Give every role that learns its optimizer state, and weigh what each role keeps."""
    figures: Figures = {}
    seen, ema = set(), run.services.get("ema")
    for role in run.roles.values():
        weights: list[Tensor] = [] if role.module in seen else list(role.module.parameters())
        seen.add(role.module)
        kinds: dict[str, list[Tensor]] = {
            "weights": weights,
            "gradients": list(role.parameters.values()),
            "optimizer": _optimizer_state(role),
            "ema": list(ema.averages.get(role, {}).values()) if ema else [],
        }
        if role.options.offload:
            meter.leave_out(tensor for tensors in kinds.values() for tensor in tensors)
        for kind, tensors in kinds.items():
            size = sum(local(tensor).nbytes for tensor in tensors)
            figures["state", role.name, kind] = 0 if role.options.offload else size
    gc.collect()
    return figures


def _optimizer_state(role: Role) -> list[Tensor]:
    if not role.trainable:
        return []
    for parameter in role.parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    role.update([], 0.0)
    return [tensor for state in role.optimizer.state.values() for tensor in state.values()]


def _step(run: Run, meter: Meter) -> tuple[dict[tuple[Any, ...], int], Counter[str]]:
    """The peak up to each region's end, and the FLOPs of each outermost region."""
    peaks: dict[tuple[Any, ...], int] = {}
    visits: Counter[tuple[str, ...]] = Counter()
    spent: Counter[str] = Counter()

    @contextmanager
    def metered() -> Iterator[None]:
        path, before = tuple(run.regions), meter.flops
        yield
        visits[path] += 1
        peaks[path, visits[path]] = meter.take_peak()
        if len(path) == 1:
            spent[path[0]] += meter.flops - before

    run.services["sketch"].around = metered
    meter.take_peak()
    train_step(run)
    return peaks, spent
