"""The Self-Forcing cycle of `cycle.py`: fvtrain against `baseline.py`.

Both start from the same weights, take the same data, noise and exits, checkpoint every block, and
cache the text's keys and values. Their losses are compared before any time is reported. On a CPU
they take turns. A GPU does not hold both, so there fvtrain's cycles come first. The spread is that
of the cycles' own ratios. Memory is the most that a cycle adds to weights and optimizer state.
"""

import gc
import json
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from baseline import Baseline, Draws, stock_model
from cycle import BETAS, RATE, SIZES, cycle_recipe
from fvtrain import Run
from fvtrain.parallel.ranks import local
from fvtrain.training.step import train_step
from fvtrain.training.threads import threads_for, using_threads
from fvtrain_plugins.api import ROLLOUT, family_of, sampler_of
from fvtrain_plugins.performance.devices import peak_tflops
from fvtrain_plugins.performance.memory import Peak, measuring_peak
from fvtrain_plugins.performance.timing import seconds
from measuring import default_device, hardware

SIDES = ("baseline", "fvtrain")


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


class Cycle(NamedTuple):
    """A cycle that fvtrain has run, for the baseline to repeat."""

    draws: list[Draws]
    with_memory: bool
    cost: Cost
    metrics: dict[str, float]


def baseline_like(run: Run) -> Baseline:
    """Build a baseline with the run's weights, in host memory."""
    shape, sampler = family_of(run).latent_shape, sampler_of(run)
    models = []
    for name in ("student", "critic", "teacher"):
        module: Any = run.roles[name].module
        weights = {
            key: local(tensor).to("cpu", torch.float32, copy=True)
            for key, tensor in module.state_dict().items()
        }
        models.append(stock_model(module.config, weights, shape))
    student, critic, teacher = models
    return Baseline(
        student,
        critic,
        teacher,
        lambda model: torch.optim.AdamW(model.parameters(), RATE, BETAS, weight_decay=0.01),
        sampler.timesteps,
        sampler.causal.chunk_frames if sampler.causal else 0,
        sampler.negative,
        run.plugins["dmd"].instance.options.guidance,
        mixed=run.compute_dtype == torch.bfloat16,
    )


def draws_of_next_step(run: Run) -> list[Draws]:
    shape, dmd, draws = family_of(run).latent_shape, run.plugins["dmd"].instance, []
    for (batch,) in run.batches(run.step + 1):
        steps = range(run.get(ROLLOUT).exit_step(batch) + 1)
        timesteps = dmd.critic.draw_timesteps(batch, "score", dmd.score_timestep)
        draws.append(
            Draws(
                batch.data["text"],
                [batch.normal(f"noise.{step}", shape) for step in steps],
                torch.tensor(timesteps, device=run.device)[:, 0],
                batch.normal("score_noise", shape),
            )
        )
    return draws


def cost_of(work: Callable[[], object], device: torch.device, with_memory: bool) -> Cost:
    with measuring_peak(device) if with_memory else nullcontext(Peak()) as peak:
        elapsed = seconds(work, device)
    return Cost(elapsed, peak.added_bytes)


def cycles_of(run: Run, memory_cycles: list[bool]) -> Iterator[Cycle]:
    for with_memory in memory_cycles:
        draws = draws_of_next_step(run)
        cost = cost_of(partial(train_step, run), run.device, with_memory)
        run.metrics["step_time_s"] = 1  # so that the monitor's rate is the cycle's work
        run.call("after_step")
        yield Cycle(draws, with_memory, cost, run.metrics)


def repeat_on_baseline(cycle: Cycle, baseline: Baseline, device: torch.device) -> dict[str, Any]:
    """Return both sides' costs, or exit if their losses differ."""
    losses: dict[str, float] = {}
    cost = cost_of(lambda: losses.update(baseline.cycle(cycle.draws)), device, cycle.with_memory)
    gaps = {name: abs(cycle.metrics[name] / value - 1) for name, value in losses.items()}
    for name, gap in gaps.items():
        if not gap < (5e-2 if baseline.mixed else 1e-4):
            sys.exit(f"{name} is {cycle.metrics[name]}, and the baseline's is {losses[name]}")
    tflop = cycle.metrics["perf/estimated_tflops_per_gpu"]
    return {"baseline": cost, "fvtrain": cycle.cost, "gap": max(gaps.values()), "tflop": tflop}


def compare(size: str, device: torch.device, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(cycle_recipe(size, device, Path(folder)))
        run.call("setup")
    baseline, on_gpu = baseline_like(run), device.type == "cuda"
    # The first cycle warms up. Measuring memory slows a CPU down, so there it gets an extra cycle.
    memory_cycles = [False] * (count if on_gpu else count + 1) + [True]
    with using_threads(threads_for(run)):  # for both, as many as training would take
        cycles: Iterable[Cycle] = cycles_of(run, memory_cycles)
        if on_gpu:
            cycles = list(cycles)
            del run
            gc.collect()
            for model in (baseline.student, baseline.critic, baseline.teacher):
                model.to(device)
        turns = [repeat_on_baseline(cycle, baseline, device) for cycle in cycles]
    return _summary(turns, turns[1 : count + 1], device)


def _summary(
    turns: list[dict[str, Any]], timed: list[dict[str, Any]], device: torch.device
) -> dict[str, Any]:
    means = {side: fmean(turn[side].seconds for turn in timed) for side in SIDES}
    ratios = [turn["baseline"].seconds / turn["fvtrain"].seconds for turn in timed]
    result = {
        "speedup": means["baseline"] / means["fvtrain"],
        "spread": [min(ratios), max(ratios)],
        "cycles": len(timed),
        "seconds": means,
        "peak_mib": {side: turns[-1][side].peak_bytes / 2**20 for side in SIDES},
        "largest_loss_difference": max(turn["gap"] for turn in turns),
        "hardware": hardware(device),
    }
    if peak := peak_tflops(hardware(device)):
        result["mfu"] = fmean(turn["tflop"] for turn in timed) / means["fvtrain"] / peak
    return result


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default=default_device())
    add("--sizes", nargs="+", choices=SIZES, default=["small", "wide"])
    add("--cycles", type=int, help="timed cycles (default: 20 for small, else 5)")
    add("--json", action="store_true")
    options = parser.parse_args()
    results = {
        size: compare(size, options.device, options.cycles or (20 if size == "small" else 5))
        for size in options.sizes
    }
    if options.json:
        print(json.dumps(results))
        return
    for size, result in results.items():
        (low, high), hardware_used = result["spread"], result["hardware"]
        print(f"{size}: {result['speedup']:.2f}×, from {low:.2f} to {high:.2f} ({hardware_used})")
        if "mfu" in result:
            print(f"  MFU {result['mfu']:.0%}")
        for side in SIDES:
            print(f"  {side}: {result['seconds'][side]:.2f} s, {result['peak_mib'][side]:.1f} MiB")


if __name__ == "__main__":
    main()
