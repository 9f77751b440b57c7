"""Measures a recipe's step at a few depths and exits, and extends the result to all of them.

FLOPs and the peak within any one region are both linear in a model's number of blocks.
"""

import math
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby

import torch
import torch.distributed as dist

from fvtrain import Recipe, Run
from fvtrain_plugins.api import PREDICTOR, ROLLOUT, Denoiser, sampler_of
from fvtrain_plugins.planning.fake_step import Figures, measure_sampling, measure_step
from fvtrain_plugins.planning.sketch import sketched, sketching_family


@dataclass
class Cost:
    flops: float  # per step and sample
    peak: float  # bytes on one rank
    state: dict[str, dict[str, float]]  # bytes on one rank, by role and kind
    host: float = 0.0  # bytes that one rank keeps in host memory
    # The bytes that `keep_gathered` would add, for each kind of role that could have it.
    gathered: dict[str, float] = field(default_factory=dict)
    # The bytes of gradient that a backward pass sends to the host, by offloaded role.
    offloaded: dict[str, float] = field(default_factory=dict)
    flops_at_worst_exit: float = 0.0


def workers() -> Executor:
    """Processes for dry runs, each of which forms a fake job of its own."""
    # Forked workers inherit the slow imports, but a real job's group too, and a CUDA that they
    # cannot use. macOS cannot fork safely.
    can_fork = sys.platform == "linux" and not (dist.is_initialized() or torch.cuda.is_available())
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    return ProcessPoolExecutor(min(4, os.cpu_count() or 1), context)


def dry_run(recipe: Recipe, world: int, pool: Executor, *, memory_only: bool = False) -> Cost:
    outline = Run(sketched(recipe, {}), world=world)
    weights = _exit_weights(outline)
    exits = worst_first(outline, weights)
    if memory_only:
        exits = exits[:1]
    cuts = _Cuts(outline, exits)

    jobs: dict[tuple[int, int | None], Future[Figures]] = {}
    for exit_step in exits:
        deepened = [depth for depth in cuts.cut if cuts.measured_at(exit_step, depth) == exit_step]
        for depth in (None, *deepened):
            depths, for_memory = cuts.depths(exit_step, depth), exit_step == exits[0]
            jobs[exit_step, depth] = pool.submit(
                measure_step, recipe, world, depths, exit_step, for_memory
            )
    measured = {key: job.result() for key, job in jobs.items()}
    full = {exit_step: cuts.extended(measured, exit_step) for exit_step in exits}

    flops = 0.0
    for exit_step in exits:
        for phase, share in weights[exit_step].items():
            flops += full[exit_step]["flops", phase] * share
    largest = full[exits[0]]
    state: dict[str, dict[str, float]] = {}
    for (area, *rest), size in largest.items():
        if area == "state":
            role, kind = rest
            state.setdefault(role, {})[kind] = size
    peak = max(size for key, size in largest.items() if key[0] == "peak")
    host = sum(size for key, size in largest.items() if key[0] == "host")
    gathered = {key[1]: size for key, size in largest.items() if key[0] == "gathered"}
    offloaded = {key[1]: size for key, size in largest.items() if key[0] == "offloaded"}
    at_worst_exit = sum(size for key, size in largest.items() if key[0] == "flops")
    return Cost(flops, peak, state, host, gathered, offloaded, at_worst_exit)


def worst_first(run: Run, exits: Iterable[int]) -> list[int]:
    """The first takes the most memory: the trained schedule's last step."""
    steps = len(sampler_of(run).timesteps)
    return sorted(set(exits), key=lambda each: (each < steps, each), reverse=True)


def sampling_flops(recipe: Recipe, world: int, pool: Executor) -> dict[str, float]:
    """What one video costs with each of the usual schedules."""
    outline = Run(sketched(recipe, {}), world=world)
    family, predictor = sketching_family(outline), outline.find(PREDICTOR)
    depth_of = {role: family.describe(outline, role).depth for role in Denoiser.roles_of(outline)}
    fewest = predictor.depth if predictor else 1
    jobs = [
        pool.submit(measure_sampling, recipe, world, dict.fromkeys(depth_of.values(), depth))
        for depth in (fewest, fewest + 1)
    ]
    fewer, more = (job.result() for job in jobs)
    added = depth_of[sampler_of(outline).student.experts[0].role] - fewest
    return {name: fewer[name] + (more[name] - fewer[name]) * added for name in fewer}


class _Cuts:
    """How short the models are cut. Models of one depth are cut, and deepened, together."""

    def __init__(self, run: Run, exits: list[int]) -> None:
        family, predictor = sketching_family(run), run.find(PREDICTOR)
        depth_of = {role: family.describe(run, role).depth for role in Denoiser.roles_of(run)}
        if not dist.is_initialized():  # within a job, a model would wait for the other ranks
            family.sketch(run, next(iter(depth_of)), 1)  # its imports, once and not in each worker
        self.exits = exits
        self.stride = math.lcm(*(role.options.recompute_every or 1 for role in depth_of))
        self.for_predictor = predictor.depth if predictor else 0
        self.all = set(depth_of.values())
        self.students = {depth for role, depth in depth_of.items() if role.kind == "student"}
        too_shallow_to_cut = max(3, self.for_predictor) + 2 * self.stride - 1
        self.cut = {depth for depth in self.all if depth > too_shallow_to_cut}

    def depths(self, exit_step: int, deepened: int | None = None) -> dict[int, int]:
        """For each true depth, the one that is run."""
        # FSDP holds the most around a block that has neighbours on both sides.
        fewest = max(3 if exit_step == self.exits[0] else 1, self.for_predictor)
        fewest = math.ceil(fewest / self.stride) * self.stride
        depths = {depth: fewest if depth in self.cut else depth for depth in self.all}
        if deepened is not None:
            depths[deepened] += self.stride
        return depths

    def measured_at(self, exit_step: int, depth: int) -> int:
        """Only the cost of a student's block depends on the exit."""
        # Even a frozen block is measured where memory is, as a loss may pass gradient through it.
        return exit_step if depth in self.students else self.exits[0]

    def extended(self, measured: dict[tuple[int, int | None], Figures], exit_step: int) -> Figures:
        """The figures at the true depths: all for the first exit, and FLOPs for the others."""
        figures = {
            key: size
            for key, size in measured[exit_step, None].items()
            if exit_step == self.exits[0] or key[0] == "flops"
        }
        for depth in self.cut:
            at = self.measured_at(exit_step, depth)
            fewer, more = measured[at, None], measured[at, depth]
            strides = (depth - self.depths(exit_step)[depth]) / self.stride
            for key in figures:
                figures[key] += (more[key] - fewer[key]) * strides
        return figures


def _exit_weights(run: Run) -> dict[int, dict[str, float]]:
    """The exits to run, each with its weight in the mean cost of either kind of update.

    Among exits that fall to the same network, cost is linear, so the first and last are enough.
    """
    rollout, sampler = run.find(ROLLOUT), sampler_of(run).sampler
    if rollout is None:
        return {0: {"critic_update": 1, "student_update": 1}}

    def network(step: int) -> object:
        if sampler.schedule or step >= len(sampler.timesteps):
            return step  # the steps of such a schedule need not cost alike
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
