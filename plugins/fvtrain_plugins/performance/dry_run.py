"""Measures a recipe's step at a few depths and exits, and extends the result to all of them.

FLOPs and the peak within any one region are both linear in a model's number of blocks.
"""

import math
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from typing import Any

from fvtrain import Recipe, Run
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.performance.fake_step import Figures, measure_step
from fvtrain_plugins.performance.sketch import sketched
from fvtrain_plugins.sampling.plugin import sampler_of


@dataclass
class Cost:
    flops: float  # per step and sample
    peak: float  # bytes on one rank
    state: dict[str, dict[str, float]]  # bytes on one rank, by role and kind
    host: float = 0.0  # bytes that one rank keeps in host memory


def workers() -> Executor:
    """Processes for dry runs, each of which forms a fake job of its own."""
    # Forked workers inherit this slow import, but macOS cannot fork safely.
    import_module("fvtrain_plugins.wan.transformer")
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    return ProcessPoolExecutor(min(4, os.cpu_count() or 1), context)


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
        return pool.submit(measure_step, recipe, world, depths, exit_step, exit_step == last)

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
        sum(size for key, size in full[last].items() if key[0] == "host"),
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
