"""Whether a recipe fits some GPUs, what it costs there, and what to change if it does not fit."""

import math
from bisect import bisect_left
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from fvtrain import Recipe, Run
from fvtrain.config.settings import Settings
from fvtrain.plugins.loading import load_plugins
from fvtrain_plugins.api import DATA, ROLLOUT, Denoiser, HasBuckets, family_of, images_of
from fvtrain_plugins.performance.devices import Device
from fvtrain_plugins.planning.dry_run import Cost, dry_run, sampling_flops, workers
from fvtrain_plugins.planning.remedies import ladder, other_ways
from fvtrain_plugins.planning.sketch import configured_alone, sketched, sketching_family
from fvtrain_plugins.protocols.family import name_of_family
from fvtrain_plugins.protocols.planning import CachesText, EncodesPrompts

GIB = 2**30
# Allowances for what is no tensor: the allocator's slack, and CUDA's and NCCL's own memory.
SLACK, RESERVE_GIB = 0.10, 3.0
PROCESS_GIB = 16.0  # of host memory, for the libraries, the data and the loading of weights
# The CPU adds up an offloaded role's gradients while the GPU waits. 16 Xeon cores reach 35 GB/s.
ACCUMULATED_BYTES_PER_SECOND = 20e9
ROLLED_OUT = ("student", "predictor")


def changed(recipe: Recipe, overrides: list[str]) -> Recipe:
    recipe = deepcopy(recipe)
    for assignment in overrides:
        recipe.override(assignment)
    return recipe


def fitted_layout(recipe: Recipe, gpus: int) -> list[str]:
    """The overrides that bring the recipe's layout and batch nearest to `gpus` ranks."""
    settings = recipe.validate(Settings, recipe.values)
    layout, run = settings.parallel, settings.run
    sequence = math.gcd(layout.sequence, gpus)
    data_ranks = gpus // sequence
    shard = data_ranks // math.gcd(layout.replicate, data_ranks)
    if layout.shard and layout.replicate > 1:
        shard = max(n for n in range(1, layout.shard + 1) if data_ranks % n == 0)
    elif layout.replicate == 1:
        shard = data_ranks
    unit = data_ranks * (run.micro_batch or 1)
    wanted = {
        "parallel.replicate": (layout.replicate, data_ranks // shard),
        "parallel.shard": (layout.shard or shard, shard),
        "parallel.sequence": (layout.sequence, sequence),
        "run.global_batch": (run.global_batch, math.ceil(run.global_batch / unit) * unit),
    }
    return [f"{key}={new}" for key, (old, new) in wanted.items() if new != old]


def fit_layout(recipe: Recipe, gpus: int) -> list[str]:
    """Apply `fitted_layout`, but for keys on the command line, and return what has changed."""
    given = {".".join(key) for key in recipe.overridden()}
    changes = [each for each in fitted_layout(recipe, gpus) if each.split("=")[0] not in given]
    for change in changes:
        recipe.override(change)
    return changes


class _Remedy(NamedTuple):
    changes: list[str]
    cost: Cost


class Planner:
    def __init__(self, recipe: Recipe, gpus: int, device: Device) -> None:
        self.layout = fitted_layout(recipe, gpus)
        self.recipe, self.gpus, self.device = changed(recipe, self.layout), gpus, device
        if "compute" not in recipe.values.get("precision", {}):
            self.recipe.override("precision.compute=bfloat16")
        self.as_written = self.recipe
        sketched(self.recipe, {})  # refuses a recipe that cannot be planned
        self.bucket = _largest_bucket(self.recipe)
        self.recipe = changed(self.recipe, self.bucket)
        self.outline = Run(sketched(self.recipe, {}), world=gpus)

    def report(self, mfu: float) -> dict[str, Any]:
        with workers() as pool:
            cost = dry_run(self.recipe, self.gpus, pool)
            needs = self._needs(self.recipe, cost, mfu)
            fits = needs["needed_gib"] <= self.device.gib
            remedy = None if fits else self._remedy(pool, self.device.gib)
        with_remedy = None
        if remedy:
            # Remedies are tried at the worst exit alone. The others' work is taken to grow alike.
            growth = remedy.cost.flops_at_worst_exit / cost.flops_at_worst_exit
            remedied = replace(remedy.cost, flops=cost.flops * growth)
            with_remedy = self._needs(changed(self.recipe, remedy.changes), remedied, mfu)
        room_for = self._room_for(cost, needs["peak_gib"])
        return needs | {
            "step_peak_gib": _step_peak_gib(self.recipe, cost),
            "device_gib": self.device.gib,
            "fits": fits,
            "roles_gib": {
                role: {kind: size / GIB for kind, size in kinds.items()}
                for role, kinds in cost.state.items()
            },
            "text_encoder_gib": _encoder_of(self.recipe).device_gib,
            "mfu": mfu,
            "layout_changes": self.layout,
            "largest_bucket": self.bucket,
            "remedy": remedy.changes if remedy else None,
            "with_remedy": with_remedy,
            "host_gib_with_remedy": with_remedy["host_gib"] if with_remedy else None,
            "other_ways": other_ways(self.outline),
            "room_for": room_for,
            "needed_gib_if_gathered": _if_gathered(cost, needs["peak_gib"]) if room_for else None,
        }

    def sampling_tflop(self) -> dict[str, float]:
        """Of one video, by schedule."""
        with workers() as pool:
            flops = sampling_flops(self.as_written, self.gpus, pool)
        return {schedule: count / 1e12 for schedule, count in flops.items()}

    def needed_gib(self, pool: Executor) -> float:
        """A GPU's memory, with overheads. It takes less time than a whole report."""
        cost = dry_run(self.recipe, self.gpus, pool, memory_only=True)
        return _needed_gib(_peak_gib(self.recipe, cost))

    def remedy_within(self, gib: float) -> list[str] | None:
        with workers() as pool:
            remedy = self._remedy(pool, gib)
        return remedy.changes if remedy else None

    def _needs(self, recipe: Recipe, cost: Cost, mfu: float) -> dict[str, float]:
        """The memory and the time that `recipe` takes."""
        run, peak = Run(sketched(recipe, {}), world=self.gpus), _peak_gib(recipe, cost)
        rate = self.device.tflops * 1e12 * mfu * self.gpus / run.settings.run.global_batch
        offloading = _offload_seconds(run, cost)
        step_seconds = cost.flops / rate + offloading
        return {
            "peak_gib": peak,
            "needed_gib": _needed_gib(peak),
            "host_gib": _host_gib(recipe, run, cost),
            "tflop_per_step_per_sample": cost.flops / 1e12,
            "seconds_per_step": step_seconds,
            "seconds_offloading": offloading,
            "seconds_at_worst_exit": cost.flops_at_worst_exit / rate + offloading,
            "gpu_hours": step_seconds * run.settings.run.steps * self.gpus / 3600,
        }

    def _room_for(self, cost: Cost, peak_gib: float) -> list[str]:
        """A rollout calls its models dozens of times, so they should stay gathered if they fit."""
        if self.outline.find(ROLLOUT) is None or _if_gathered(cost, peak_gib) > self.device.gib:
            return []
        kinds = [kind for kind in ROLLED_OUT if cost.gathered.get(kind)]
        return [f"roles.{kind}.keep_gathered=true" for kind in kinds]

    def _remedy(self, pool: Executor, gib: float) -> _Remedy | None:
        """The cheapest change that alone needs at most `gib`, or else the cheapest few together."""
        rungs = ladder(self.outline, _with_data(self.recipe))
        costs: dict[tuple[str, ...], Cost] = {}

        def fits(chosen: list[list[str]]) -> bool:
            recipe = changed(self.recipe, list(chain(*chosen)))
            cost = costs[tuple(chain(*chosen))] = dry_run(recipe, self.gpus, pool, memory_only=True)
            return _needed_gib(_peak_gib(recipe, cost)) <= gib

        last = bisect_left(range(len(rungs)), True, key=lambda index: fits(rungs[: index + 1]))
        if last == len(rungs):
            return None
        needed = rungs[: last + 1]
        if last and fits([rungs[last]]):
            needed = [rungs[last]]
        final = dict(change.split("=", 1) for change in chain(*needed))
        changes = [f"{key}={value}" for key, value in final.items()]
        return _Remedy(changes, costs[tuple(chain(*needed))])


def _offload_seconds(run: Run, cost: Cost) -> float:
    """In each step. An update's first micro-batch sends its gradients while the GPU works."""
    options, later = run.settings.run, _later_micro_batches(run)
    shares = {e.role.name: e.share for each in Denoiser.all_of(run) for e in each.experts}
    sent = 0.0
    for name, size in cost.offloaded.items():
        updates = options.critic_updates if run.roles[name].learns_in == "critic" else 1
        sent += size * later * updates * shares.get(name, 1)
    return sent / ACCUMULATED_BYTES_PER_SECOND


def _later_micro_batches(run: Run) -> int:
    return run.settings.run.global_batch // (run.micro_batch * run.ranks.data_ranks) - 1


def _if_gathered(cost: Cost, peak_gib: float) -> float:
    """The GiB that are needed once the rollout's models stay gathered."""
    return _needed_gib(peak_gib + sum(cost.gathered.get(kind, 0) for kind in ROLLED_OUT) / GIB)


class _Encoder(NamedTuple):
    device_gib: float
    host_gib: float
    stays: bool  # during the steps


def _with_data(recipe: Recipe) -> Run:
    """The models and the real data plugin, which a dry run replaces. No data is read."""
    recipe = deepcopy(recipe)
    for name, plugin in load_plugins(recipe).items():
        if plugin.kind != "model" and DATA not in getattr(plugin.instance, "provides", ()):
            recipe.override(f"plugins.{name}.enabled=false")
    recipe.remove(("roles",))  # they may name an optimizer whose plugin is now off
    return configured_alone(recipe, training=False)


def _largest_bucket(recipe: Recipe) -> list[str]:
    """The overrides that give every video its size. There are none if the data has no buckets."""
    run = _with_data(recipe)
    data = run.find(DATA)
    bucket = data.largest_bucket() if isinstance(data, HasBuckets) else None
    if bucket is None:
        return []
    (_, frames, height, width), (time, rows, columns) = bucket, family_of(run).codec.stride
    sizes = {"frames": (frames - 1) * time + 1, "height": height * rows, "width": width * columns}
    return [f"plugins.{name_of_family(run)}.{key}={size}" for key, size in sizes.items()]


def _image_encoder_gib(recipe: Recipe) -> float:
    """It is loaded in every step, where the images come from a prompt file."""
    run = _with_data(recipe)
    images = images_of(run)
    if images and images.count and isinstance(run.find(DATA), EncodesPrompts):
        return images.encoder_size / GIB
    return 0.0


def _encoder_of(recipe: Recipe) -> _Encoder:
    run = _with_data(recipe)
    encoder, data = sketching_family(run).text_encoder(), run.find(DATA)
    stays = isinstance(data, EncodesPrompts) and data.keeps_text_encoder
    if encoder.on_host:
        return _Encoder(0.0, encoder.size / GIB, stays)
    return _Encoder(encoder.size / GIB, 0.0, stays)


def _host_gib(recipe: Recipe, run: Run, cost: Cost) -> float:
    data, held = _with_data(recipe).find(DATA), cost.host
    if isinstance(data, CachesText):
        held += data.cache_bytes(run)
    if _later_micro_batches(run):  # a micro-batch's gradients lie beside their sum
        held += sum(cost.offloaded.values())
    return (held / GIB + _encoder_of(recipe).host_gib) * (1 + SLACK) + PROCESS_GIB


def _peak_gib(recipe: Recipe, cost: Cost) -> float:
    state = sum(sum(kinds.values()) - kinds["gradients"] for kinds in cost.state.values())
    at_the_start = state / GIB + _encoder_of(recipe).device_gib
    return max(at_the_start, _step_peak_gib(recipe, cost))


def _step_peak_gib(recipe: Recipe, cost: Cost) -> float:
    encoder = _encoder_of(recipe)
    encoders = (encoder.device_gib if encoder.stays else 0) + _image_encoder_gib(recipe)
    return cost.peak / GIB + encoders


def _needed_gib(peak_gib: float) -> float:
    return peak_gib * (1 + SLACK) + RESERVE_GIB
