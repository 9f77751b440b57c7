"""Measures a recipe's step at a few depths and exits, and extrapolates to all of them.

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
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist

from fvtrain import Recipe, Role, Run
from fvtrain_plugins.api import PREDICTOR, ROLLOUT, Denoiser, sampler_of
from fvtrain_plugins.planning.fake_step import Figures, measure_sampling, measure_step
from fvtrain_plugins.planning.stand_ins import dry_run_recipe, plannable_family

Variant = tuple[int, int | None]  # an exit, and the true depth whose models get more blocks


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
    """Return a pool for dry runs. Each of its processes forms a fake job."""
    # Forked workers inherit the slow imports, but a real job's group too, and a CUDA that they
    # cannot use. macOS cannot fork safely.
    can_fork = sys.platform == "linux" and not (dist.is_initialized() or torch.cuda.is_available())
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    return ProcessPoolExecutor(min(4, os.cpu_count() or 1), context)


def dry_run(recipe: Recipe, world: int, pool: Executor, *, memory_only: bool = False) -> Cost:
    outline = Run(dry_run_recipe(recipe), world=world)
    weights = _exit_weights(outline)
    exits = worst_first(outline, weights)
    if memory_only:
        exits = exits[:1]
    shallow = _ShallowModels(outline, exits)

    measure = partial(measure_step, recipe, world)
    jobs: dict[Variant, Future[Figures]] = {}
    for exit_step in exits:
        for depth in (None, *shallow.cut_depths):
            if depth is None or shallow.exit_measured_at(exit_step, depth) == exit_step:
                depths, for_memory = shallow.depths(exit_step, depth), exit_step == exits[0]
                jobs[exit_step, depth] = pool.submit(measure, depths, exit_step, for_memory)
    measured = {key: job.result() for key, job in jobs.items()}
    full = {exit_step: shallow.extrapolate(measured, exit_step) for exit_step in exits}

    flops = 0.0
    for exit_step in exits:
        for phase, share in weights[exit_step].items():
            flops += full[exit_step]["flops", phase] * share
    worst = full[exits[0]]
    state: dict[str, dict[str, float]] = {}
    for (area, *rest), size in worst.items():
        if area == "state":
            role, kind = rest
            state.setdefault(role, {})[kind] = size
    peak = max(size for key, size in worst.items() if key[0] == "peak")
    host = sum(size for key, size in worst.items() if key[0] == "host")
    gathered = {key[1]: size for key, size in worst.items() if key[0] == "gathered"}
    offloaded = {key[1]: size for key, size in worst.items() if key[0] == "offloaded"}
    at_worst_exit = sum(size for key, size in worst.items() if key[0] == "flops")
    return Cost(flops, peak, state, host, gathered, offloaded, at_worst_exit)


def worst_first(run: Run, exits: Iterable[int]) -> list[int]:
    """Sort the exits by falling memory. The trained schedule's last step takes the most."""
    steps = len(sampler_of(run).timesteps)
    return sorted(set(exits), key=lambda step: (step < steps, step), reverse=True)


def sampling_flops(recipe: Recipe, world: int, pool: Executor) -> dict[str, float]:
    """Return the FLOPs of sampling one video with each of the usual schedules."""
    outline = Run(dry_run_recipe(recipe), world=world)
    depth_of, predictor = _depths_by_role(outline), outline.find(PREDICTOR)
    fewest = predictor.depth if predictor else 1
    jobs = [
        pool.submit(measure_sampling, recipe, world, dict.fromkeys(depth_of.values(), depth))
        for depth in (fewest, fewest + 1)
    ]
    fewer, more = (job.result() for job in jobs)
    added = depth_of[sampler_of(outline).student.experts[0].role] - fewest
    return {name: fewer[name] + (more[name] - fewer[name]) * added for name in fewer}


def _depths_by_role(run: Run) -> dict[Role, int]:
    return {
        role: plannable_family(run).describe(run, role).depth for role in Denoiser.roles_of(run)
    }


class _ShallowModels:
    """Chooses the few blocks that a dry run has. Models of equal depth are cut together."""

    def __init__(self, run: Run, exits: list[int]) -> None:
        depth_of, predictor = _depths_by_role(run), run.find(PREDICTOR)
        if not dist.is_initialized():  # within a job, a model would wait for the other ranks
            # This does the family's slow imports once, for every forked worker.
            plannable_family(run).sketch(run, next(iter(depth_of)), 1)
        self.exits = exits
        self.stride = math.lcm(*(role.options.recompute_every or 1 for role in depth_of))
        self.predictor_depth = predictor.depth if predictor else 0
        self.true_depths = set(depth_of.values())
        self.student_depths = {depth for role, depth in depth_of.items() if role.kind == "student"}
        too_shallow_to_cut = max(3, self.predictor_depth) + 2 * self.stride - 1
        self.cut_depths = {depth for depth in self.true_depths if depth > too_shallow_to_cut}

    def depths(self, exit_step: int, deepened: int | None = None) -> dict[int, int]:
        """Map each true depth to the one that is run. `deepened` gets one stride more."""
        # FSDP holds the most around a block that has neighbours on both sides.
        fewest = max(3 if exit_step == self.exits[0] else 1, self.predictor_depth)
        fewest = math.ceil(fewest / self.stride) * self.stride
        depths = {
            depth: fewest if depth in self.cut_depths else depth for depth in self.true_depths
        }
        if deepened is not None:
            depths[deepened] += self.stride
        return depths

    def exit_measured_at(self, exit_step: int, depth: int) -> int:
        """Return where a block is measured. Only a student's cost depends on the exit."""
        # Even a frozen block is measured where memory is, as a loss may pass gradient through it.
        return exit_step if depth in self.student_depths else self.exits[0]

    def extrapolate(self, measured: dict[Variant, Figures], exit_step: int) -> Figures:
        """Return the figures at the true depths: all at the worst exit, and FLOPs elsewhere."""
        figures = {
            key: size
            for key, size in measured[exit_step, None].items()
            if exit_step == self.exits[0] or key[0] == "flops"
        }
        for depth in self.cut_depths:
            at = self.exit_measured_at(exit_step, depth)
            fewer, more = measured[at, None], measured[at, depth]
            strides = (depth - self.depths(exit_step)[depth]) / self.stride
            for key in figures:
                figures[key] += (more[key] - fewer[key]) * strides
        return figures


def _exit_weights(run: Run) -> dict[int, dict[str, float]]:
    """Return the exits to run, each with its weight in the mean cost of either kind of update.

    Among exits that use the same network, cost is linear, so the first and last are enough.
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
        for _, group in groupby(exits, network):
            steps = list(group)
            first, last = steps[0], steps[-1]
            for step in steps:
                towards_last = (step - first) / max(1, last - first)
                weights[first][phase] += (1 - towards_last) / len(exits)
                weights[last][phase] += towards_last / len(exits)
    return weights
