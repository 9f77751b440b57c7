"""Whether a recipe fits some GPUs, what it costs there, and what to change if it does not fit."""

from bisect import bisect_left
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from fvtrain import Recipe, Run
from fvtrain_plugins.api import DATA, FAMILY, ROLLOUT, Denoiser, family_of, images_of
from fvtrain_plugins.performance.devices import ASSUMED_MFU, Device
from fvtrain_plugins.planning.dry_run import Cost, dry_run, workers
from fvtrain_plugins.planning.layout import layout_overrides, with_overrides
from fvtrain_plugins.planning.progress import Progress, plan_progress, unseen
from fvtrain_plugins.planning.savings import last_resorts, savings_by_price
from fvtrain_plugins.planning.stand_ins import (
    dry_run_recipe,
    models_and_data,
    plannable_family,
    quiet_run,
)
from fvtrain_plugins.protocols.family import pixel_size
from fvtrain_plugins.protocols.planning import CachesText, EncodesPrompts, HasBuckets

GIB = 2**30
# Allowances beyond the tensors: the allocator's slack, and the memory of CUDA and NCCL themselves.
SLACK, RESERVE_GIB = 0.10, 3.0
PROCESS_GIB = 16.0  # of host memory, for the libraries, the data and the loading of weights
# The CPU adds up an offloaded role's gradients while the GPU waits. 16 Xeon cores reach 35 GB/s.
ACCUMULATED_BYTES_PER_SECOND = 20e9
ROLLOUT_ROLES = ("student", "predictor")


class _Remedy(NamedTuple):
    overrides: list[str]
    cost: Cost


class _Memory:
    """One rank's memory: what a dry run measured, plus the encoders that a dry run leaves out."""

    def __init__(self, recipe: Recipe, cost: Cost) -> None:
        run = models_and_data(recipe)
        self._cost, self._data = cost, run.find(DATA)
        encoder, images = plannable_family(run).text_encoder(), images_of(run)
        self.text_encoder_gib = 0.0 if encoder.on_host else encoder.size / GIB
        self._host_encoder_gib = encoder.size / GIB if encoder.on_host else 0.0
        encoders_in_step = 0.0
        if isinstance(self._data, EncodesPrompts):
            if self._data.keeps_text_encoder:
                encoders_in_step += self.text_encoder_gib
            if images and images.count:  # a prompt file's images are encoded in every step
                encoders_in_step += images.encoder_size / GIB
        self.step_peak_gib = cost.peak / GIB + encoders_in_step
        state = sum(sum(kinds.values()) - kinds["gradients"] for kinds in cost.state.values())
        self.peak_gib = max(state / GIB + self.text_encoder_gib, self.step_peak_gib)
        self.needed_gib = _with_overheads(self.peak_gib)

    def host_gib(self, run: Run) -> float:
        size = self._cost.host
        if isinstance(self._data, CachesText):
            size += self._data.cache_bytes(run)
        if run.accumulation_steps > 1:  # a micro-batch's gradients are held beside their sum
            size += sum(self._cost.offloaded.values())
        return (size / GIB + self._host_encoder_gib) * (1 + SLACK) + PROCESS_GIB


class Planner:
    """Plans `recipe` for `gpus` GPUs, with its layout fitted to them and at its largest bucket."""

    def __init__(self, recipe: Recipe, gpus: int, device: Device) -> None:
        self.gpus, self.device = gpus, device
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
            memory = _Memory(self.recipe, cost)
            fits = memory.needed_gib <= self.device.gib
            remedy = None if fits else self._remedy(pool, self.device.gib, progress)
        with_remedy = self._needs_with(remedy, cost, mfu) if remedy else None
        room_for = self._room_for(cost, memory.peak_gib)
        return self._needs(self.outline, cost, memory, mfu) | {
            "step_peak_gib": memory.step_peak_gib,
            "device_gib": self.device.gib,
            "fits": fits,
            "roles_gib": {
                role: {kind: size / GIB for kind, size in kinds.items()}
                for role, kinds in cost.state.items()
            },
            "text_encoder_gib": memory.text_encoder_gib,
            "mfu": mfu,
            "layout_changes": self.layout,
            "largest_bucket": self.bucket,
            "remedy": remedy.overrides if remedy else None,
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
        return _Memory(self.recipe, cost).needed_gib

    def remedy_within(self, gib: float) -> list[str] | None:
        """Return the cheapest overrides with which a GPU needs at most `gib`."""
        with workers() as pool:
            remedy = self._remedy(pool, gib)
        return remedy.overrides if remedy else None

    def _needs(self, run: Run, cost: Cost, memory: _Memory, mfu: float) -> dict[str, float]:
        rate = self.device.tflops * 1e12 * mfu * self.gpus / run.settings.run.global_batch
        offloading = _offload_seconds(run, cost)
        step_seconds = cost.flops / rate + offloading
        return {
            "peak_gib": memory.peak_gib,
            "needed_gib": memory.needed_gib,
            "host_gib": memory.host_gib(run),
            "tflop_per_step_per_sample": cost.flops / 1e12,
            "seconds_per_step": step_seconds,
            "seconds_offloading": offloading,
            "seconds_at_worst_exit": cost.flops_at_worst_exit / rate + offloading,
            "gpu_hours": step_seconds * run.settings.run.steps * self.gpus / 3600,
        }

    def _needs_with(self, remedy: _Remedy, before: Cost, mfu: float) -> dict[str, float]:
        # A remedy is measured only at the worst exit. The others are taken to grow in proportion.
        growth = remedy.cost.flops_at_worst_exit / before.flops_at_worst_exit
        cost = replace(remedy.cost, flops=before.flops * growth)
        recipe = with_overrides(self.recipe, remedy.overrides)
        run = quiet_run(dry_run_recipe(recipe), self.gpus)
        return self._needs(run, cost, _Memory(recipe, cost), mfu)

    def _room_for(self, cost: Cost, peak_gib: float) -> list[str]:
        """Advise `keep_gathered` if it fits, as a rollout calls its models dozens of times."""
        if self.outline.find(ROLLOUT) is None or _if_gathered(cost, peak_gib) > self.device.gib:
            return []
        kinds = [kind for kind in ROLLOUT_ROLES if cost.gathered.get(kind)]
        return [f"roles.{kind}.keep_gathered=true" for kind in kinds]

    def _remedy(self, pool: Executor, gib: float, progress: Progress = unseen) -> _Remedy | None:
        """Find the fewest of the cheapest savings that fit. If the last alone does, take that."""
        savings = savings_by_price(self.outline, models_and_data(self.recipe))
        costs: dict[tuple[str, ...], Cost] = {}

        def fits(chosen: list[list[str]]) -> bool:
            recipe = with_overrides(self.recipe, list(chain(*chosen)))
            shown = partial(progress, f"trying remedy {len(costs) + 1}")
            cost = dry_run(recipe, self.gpus, pool, memory_only=True, progress=shown)
            costs[tuple(chain(*chosen))] = cost
            return _Memory(recipe, cost).needed_gib <= gib

        last = bisect_left(range(len(savings)), True, key=lambda index: fits(savings[: index + 1]))
        if last == len(savings):
            return None
        needed = savings[: last + 1]
        if last and fits([savings[last]]):
            needed = [savings[last]]
        final_values = dict(override.split("=", 1) for override in chain(*needed))
        overrides = [f"{key}={value}" for key, value in final_values.items()]
        return _Remedy(overrides, costs[tuple(chain(*needed))])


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
    return _with_overheads(peak_gib + gathered / GIB)


def _with_overheads(peak_gib: float) -> float:
    return peak_gib * (1 + SLACK) + RESERVE_GIB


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
