"""Whether a recipe fits some GPUs, what it costs there, and what to change if it does not fit."""

import math
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fvtrain import Recipe, Run
from fvtrain_plugins.api import DATA, FAMILY, ROLLOUT, Denoiser, family_of
from fvtrain_plugins.performance.devices import ASSUMED_MFU, Device
from fvtrain_plugins.planning.dry_run import Cost, dry_run, workers
from fvtrain_plugins.planning.layout import layout_overrides, with_overrides
from fvtrain_plugins.planning.memory import GIB, Memory, with_overheads
from fvtrain_plugins.planning.progress import Progress, plan_progress, unseen
from fvtrain_plugins.planning.remedies import Fit, search
from fvtrain_plugins.planning.savings import last_resorts, savings_of
from fvtrain_plugins.planning.stand_ins import (
    dry_run_recipe,
    models_and_data,
    quiet_run,
)
from fvtrain_plugins.protocols.family import pixel_size
from fvtrain_plugins.protocols.planning import HasBuckets

# The CPU adds up an offloaded role's gradients while the GPU waits. 16 Xeon cores reach 35 GB/s.
ACCUMULATED_BYTES_PER_SECOND = 20e9
ROLLOUT_ROLES = ("student", "predictor")


class _Remedy(NamedTuple):
    overrides: list[str]
    changing_results: list[str]  # those of the overrides that do
    outline: Run
    cost: Cost
    memory: Memory


class Planner:
    """Plans `recipe` for `gpus` GPUs, with its layout fitted to them and at its largest bucket."""

    def __init__(
        self, recipe: Recipe, gpus: int, device: Device, host_gib: float | None = None
    ) -> None:
        """`host_gib` is the host memory that each GPU's process may take."""
        self.gpus, self.device, self.host_gib = gpus, device, host_gib
        self.layout = layout_overrides(recipe, gpus)
        self.recipe = self._without_bucket = with_overrides(recipe, self.layout)
        if "compute" not in recipe.values.get("precision", {}):
            self.recipe.override("precision.compute=bfloat16")
        dry_recipe = dry_run_recipe(self.recipe)  # first, as it refuses what cannot be planned
        self.bucket = _largest_bucket(self.recipe)
        if self.bucket:
            self.recipe = with_overrides(self.recipe, self.bucket)
            dry_recipe = dry_run_recipe(self.recipe)
        self.outline = Run(dry_recipe, world=gpus)  # checked, but with no model loaded

    def report(
        self, mfu: float = ASSUMED_MFU, *, with_sampling: bool = False, shows_progress: bool = False
    ) -> dict[str, Any]:
        """Return the figures that `fvtrain plan --json` prints, those of sampling if asked for."""
        with workers() as pool, plan_progress(shows_progress) as progress:

            def measure(recipe: Recipe, task: str, samples: bool) -> Cost:
                shown = partial(progress, task)
                return dry_run(recipe, self.gpus, pool, with_sampling=samples, progress=shown)

            cost = measure(self.recipe, "measuring a step", with_sampling and not self.bucket)
            sampling = cost.sampling
            if with_sampling and self.bucket:
                sampling = measure(self._without_bucket, "measuring sampling", True).sampling
            memory = Memory(self.recipe, self.outline, cost)
            fits = all(self._fit(memory, self.device.gib))
            remedy = None if fits else self._remedy(pool, self.device.gib, progress, cost)
        with_remedy = self._needs_with(remedy, cost, mfu) if remedy else None
        room_for = self._room_for(cost, memory.peak_gib)
        return self._needs(self.outline, cost, memory, mfu) | {
            "step_peak_gib": memory.step_peak_gib,
            "device_gib": self.device.gib,
            "host_limit_gib": self.host_gib,
            "fits": fits,
            "roles_gib": {
                role: {kind: size / GIB for kind, size in kinds.items()}
                for role, kinds in cost.state.items()
            },
            "text_encoder_gib": memory.text_encoder_gib,
            "decoder_gib": memory.decoder_gib,
            "mfu": mfu,
            "layout_changes": self.layout,
            "largest_bucket": self.bucket,
            "remedy": remedy.overrides if remedy else None,
            "changes_results": remedy.changing_results if remedy else [],
            "with_remedy": with_remedy,
            "host_gib_with_remedy": with_remedy["host_gib"] if with_remedy else None,
            "other_ways": last_resorts(self.outline),
            "room_for": room_for,
            "needed_gib_if_gathered": _if_gathered(cost, memory.peak_gib) if room_for else None,
            "tflop_per_video": {schedule: flops / 1e12 for schedule, flops in sampling.items()},
        }

    def needed_gib(self, pool: Executor) -> float:
        """Return only the memory that a GPU needs, which is quicker than a whole report."""
        cost = dry_run(self.recipe, self.gpus, pool, memory_only=True)
        return Memory(self.recipe, self.outline, cost).needed_gib

    def remedy_within(self, gib: float) -> tuple[list[str], list[str]]:
        """Return the cheapest overrides for at most `gib`, and those that change the results."""
        with workers() as pool:
            remedy = self._remedy(pool, gib)
        return (remedy.overrides, remedy.changing_results) if remedy else ([], [])

    def _needs(self, run: Run, cost: Cost, memory: Memory, mfu: float) -> dict[str, float]:
        rate, samples = self.device.tflops * 1e12 * mfu, run.settings.run.global_batch / self.gpus
        offloading = _offload_seconds(run, cost)
        waiting = _transfer_seconds(cost, rate, self.device.bus) * samples
        at_worst_exit = cost.flops_at_worst_exit / rate * samples + waiting
        mean_share = cost.flops / (cost.flops_at_worst_exit or 1)  # copies are taken to follow work
        step_seconds = at_worst_exit * mean_share + offloading
        return {
            "peak_gib": memory.peak_gib,
            "needed_gib": memory.needed_gib,
            "host_peak_gib": memory.host_peak_gib,
            "host_gib": memory.host_gib,
            "tflop_per_step_per_sample": cost.flops / 1e12,
            "seconds_per_step": step_seconds,
            "seconds_offloading": offloading,
            "seconds_transferring": waiting * mean_share,
            "seconds_at_worst_exit": at_worst_exit + offloading,
            "gpu_hours": step_seconds * run.settings.run.steps * self.gpus / 3600,
        }

    def _needs_with(self, remedy: _Remedy, before: Cost, mfu: float) -> dict[str, float]:
        # A remedy is measured only at the worst exit. The others are taken to grow in proportion.
        growth = remedy.cost.flops_at_worst_exit / before.flops_at_worst_exit
        cost = replace(remedy.cost, flops=before.flops * growth)
        return self._needs(remedy.outline, cost, remedy.memory, mfu)

    def _room_for(self, cost: Cost, peak_gib: float) -> list[str]:
        """Advise `keep_gathered` if it fits, as a rollout calls its models dozens of times."""
        if self.outline.find(ROLLOUT) is None or _if_gathered(cost, peak_gib) > self.device.gib:
            return []
        kinds = [kind for kind in ROLLOUT_ROLES if cost.gathered.get(kind)]
        return [f"roles.{kind}.keep_gathered=true" for kind in kinds]

    def _remedy(
        self, pool: Executor, gib: float, progress: Progress = unseen, known: Cost | None = None
    ) -> _Remedy | None:
        savings = savings_of(self.recipe, self.outline, models_and_data(self.recipe))
        rounding = {override for group in savings.rounding for override in group}
        tried: dict[tuple[str, ...], _Remedy] = {}

        def measure(overrides: tuple[str, ...]) -> Fit:
            recipe = with_overrides(self.recipe, list(overrides))
            shown = partial(progress, f"trying remedy {len(tried) + 1}")
            cost = None if overrides else known
            cost = cost or dry_run(recipe, self.gpus, pool, memory_only=True, progress=shown)
            run = quiet_run(dry_run_recipe(recipe), self.gpus)
            memory, changing = Memory(recipe, run, cost), [o for o in overrides if o in rounding]
            tried[overrides] = _Remedy(list(overrides), changing, run, cost, memory)
            return self._fit(memory, gib)

        chosen = search(savings, measure)
        return tried[chosen] if chosen else None

    def _fit(self, memory: Memory, gib: float) -> Fit:
        return Fit(memory.needed_gib <= gib, memory.host_gib <= (self.host_gib or math.inf))


def _transfer_seconds(cost: Cost, flops_per_second: float, bus: float) -> float:
    """Return the time for each sample that the GPU waits for copies, at the worst exit."""
    return sum(
        region["blocking"] / bus
        + max(0, region["overlapped"] / bus - region["flops"] / flops_per_second)
        for region in cost.regions
    )


def _offload_seconds(run: Run, cost: Cost) -> float:
    """Return the time in each step that the CPU takes to add up offloaded gradients."""
    experts = (expert for denoiser in Denoiser.all_of(run) for expert in denoiser.experts)
    shares = {expert.role.name: expert.share for expert in experts}
    additions = run.accumulation_steps - 1  # the first micro-batch's gradients cause no wait
    total_bytes = 0.0
    for name, size in cost.offloaded.items():
        updates = run.settings.run.critic_updates if run.roles[name].learns_in == "critic" else 1
        total_bytes += size * additions * updates * shares.get(name, 1)
    return total_bytes / ACCUMULATED_BYTES_PER_SECOND


def _if_gathered(cost: Cost, peak_gib: float) -> float:
    """Return the GiB that a GPU needs once the rollout's models stay gathered."""
    gathered = sum(cost.gathered.get(kind, 0) for kind in ROLLOUT_ROLES)
    return with_overheads(peak_gib + gathered / GIB)


def _largest_bucket(recipe: Recipe) -> list[str]:
    """Return the overrides that give every video the size of the data's largest bucket, if any."""
    run = models_and_data(recipe)
    data = run.find(DATA)
    bucket = data.largest_bucket() if isinstance(data, HasBuckets) else None
    if bucket is None:
        return []
    frames, height, width = pixel_size(family_of(run).codec, bucket)
    table = ".".join(run.key_of(FAMILY))
    return [f"{table}.frames={frames}", f"{table}.height={height}", f"{table}.width={width}"]
