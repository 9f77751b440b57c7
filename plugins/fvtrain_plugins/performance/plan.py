"""Whether a recipe fits some GPUs, what it costs there, and what to change if it does not fit."""

import math
from bisect import bisect_left
from concurrent.futures import Executor
from copy import deepcopy
from typing import Any

from fvtrain import Recipe, Run, load_plugins
from fvtrain.settings import Settings
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.performance.devices import Device
from fvtrain_plugins.performance.dry_run import Cost, dry_run, workers
from fvtrain_plugins.performance.sketch import sketched

GIB = 2**30
# Allowances for what is no tensor: the allocator's slack, and CUDA's and NCCL's own memory.
SLACK, RESERVE_GIB = 0.10, 3.0
PROCESS_GIB = 16.0  # of host memory, for the libraries, the data and the loading of weights
UMT5_XXL_WIDTH, UMT5_XXL_PARAMETERS = 4096, 5.68e9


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


class Planner:
    def __init__(self, recipe: Recipe, gpus: int, device: Device) -> None:
        self.layout = fitted_layout(recipe, gpus)
        self.recipe, self.gpus, self.device = changed(recipe, self.layout), gpus, device
        if "compute" not in recipe.values.get("precision", {}):
            self.recipe.override("precision.compute=bfloat16")
        self.outline = Run(sketched(self.recipe, {}), world=gpus)

    def report(self, mfu: float) -> dict[str, Any]:
        with workers() as pool:
            cost, options = dry_run(self.recipe, self.gpus, pool), self.outline.settings.run
            peak = self._peak_gib(self.recipe, cost)
            fits = _needed_gib(peak) <= self.device.gib
            remedy = None if fits else self._remedy(pool)
        step_seconds = (
            cost.flops * options.global_batch / (self.device.tflops * 1e12 * mfu * self.gpus)
        )
        return {
            "peak_gib": peak,
            "needed_gib": _needed_gib(peak),
            "device_gib": self.device.gib,
            "fits": fits,
            "roles_gib": {
                role: {kind: size / GIB for kind, size in kinds.items()}
                for role, kinds in cost.state.items()
            },
            "text_encoder_gib": self._encoder_gib(self.recipe)[0],
            "host_gib": self._host_gib(cost),
            "tflop_per_step_per_sample": cost.flops / 1e12,
            "mfu": mfu,
            "seconds_per_step": step_seconds,
            "gpu_hours": step_seconds * options.steps * self.gpus / 3600,
            "layout_changes": self.layout,
            "remedy": remedy,
        }

    def needed_gib(self, pool: Executor, recipe: Recipe | None = None) -> float:
        """A GPU's memory, with overheads. It takes less time than a whole report."""
        recipe = recipe or self.recipe
        cost = dry_run(recipe, self.gpus, pool, memory_only=True)
        return _needed_gib(self._peak_gib(recipe, cost))

    def _host_gib(self, cost: Cost) -> float:
        on_host = self.outline.plugins["wan"].table["text_encoder"] == "cpu"
        encoder = 2 * UMT5_XXL_PARAMETERS if on_host else 0
        return (cost.host + encoder) / GIB * (1 + SLACK) + PROCESS_GIB

    def _encoder_gib(self, recipe: Recipe) -> tuple[float, bool]:
        """What the text encoder takes on a GPU, and whether it stays there during steps."""
        plugins = load_plugins(recipe)
        is_xxl = self.outline.services["family"].codec.text_shape[1] == UMT5_XXL_WIDTH
        if not is_xxl or plugins["wan"].table["text_encoder"] == "cpu":
            return 0.0, False
        stays = "prompts" in plugins and not plugins["prompts"].table["cache"]
        return 2 * UMT5_XXL_PARAMETERS / GIB, stays

    def _peak_gib(self, recipe: Recipe, cost: Cost) -> float:
        encoder, stays = self._encoder_gib(recipe)
        state = sum(sum(kinds.values()) - kinds["gradients"] for kinds in cost.state.values())
        return max(cost.peak / GIB + encoder * stays, state / GIB + encoder)

    def _remedy(self, pool: Executor) -> list[str] | None:
        """The cheapest change that is enough alone, or else the cheapest few together."""
        ladder = self._ladder()

        def fits(rungs: list[list[str]]) -> bool:
            recipe = changed(self.recipe, [change for rung in rungs for change in rung])
            return self.needed_gib(pool, recipe) <= self.device.gib

        last = bisect_left(range(len(ladder)), True, key=lambda index: fits(ladder[: index + 1]))
        if last == len(ladder):
            return None
        rungs = [ladder[last]] if last and fits([ladder[last]]) else ladder[: last + 1]
        final = dict(change.split("=") for rung in rungs for change in rung)
        return [f"{key}={value}" for key, value in final.items()]

    def _ladder(self) -> list[list[str]]:
        """Changes that save memory and leave results alone, by rising cost in time."""
        run, tables = self.outline, self.outline.resolved_recipe()["plugins"]
        roles = [expert.role for denoiser in Denoiser.all_of(run) for expert in denoiser.experts]
        config = [run.services["family"].config(run, role) for role in roles]
        heads = math.gcd(*(each["num_attention_heads"] for each in config))
        learning = list(dict.fromkeys(role.kind for role in run.roles.values() if role.trainable))
        batching = (("dmd", "batch_guidance"), ("rollout", "batch_critic"))
        plain = [
            r.kind for r in run.roles.values() if r.trainable and r.options.recompute_every != 1
        ]

        def split(sequence: int) -> list[str]:
            layout = {"replicate": 1, "shard": self.gpus // sequence, "sequence": sequence}
            micro = [] if run.settings.run.micro_batch else [f"run.micro_batch={run.micro_batch}"]
            return [f"parallel.{key}={value}" for key, value in layout.items()] + micro

        splits = [n for n in range(run.ranks.sequence + 1, 9) if heads % n == self.gpus % n == 0]
        ladder = [
            [
                f"plugins.{name}.{key}=false"
                for name, key in batching
                if tables.get(name, {}).get(key)
            ],
            ["plugins.prompts.cache=true"] * self._encoder_gib(self.recipe)[1],
            ["run.micro_batch=1"] * (run.micro_batch > 1),
            split(run.ranks.sequence) * (run.ranks.replicate > 1),
            [f"roles.{kind}.recompute_every=1" for kind in dict.fromkeys(plain)],
            *(split(sequence) for sequence in splits),
            [f"roles.{kind}.keep_attention=false" for kind in learning],
            [
                f"roles.{kind}.offload=true"
                for kind in dict.fromkeys(r.kind for r in run.roles.values())
            ]
            + ["plugins.wan.text_encoder=cpu"],
        ]
        return [rung for rung in ladder if rung]


def _needed_gib(peak_gib: float) -> float:
    return peak_gib * (1 + SLACK) + RESERVE_GIB
