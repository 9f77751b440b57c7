"""Compares a trial run's measured memory and time with `plan`'s, and says what to change."""

from functools import cached_property
from typing import Any

import torch

from fvtrain import Recipe, UsageError
from fvtrain.config.settings import Settings
from fvtrain.parallel.devices import host_peak_bytes
from fvtrain_plugins.doctor.checks import products
from fvtrain_plugins.doctor.machine import Finding, Machine
from fvtrain_plugins.performance.devices import ASSUMED_MFU, Device, peak_tflops
from fvtrain_plugins.planning.layout import with_overrides
from fvtrain_plugins.planning.memory import GIB
from fvtrain_plugins.planning.plan import Planner
from fvtrain_plugins.planning.text import as_flags, effect_on_results

NEARLY_FULL = 0.95  # of a GPU's memory. Later steps vary a little, and NCCL and cuDNN take some too
NOTABLE_RATIO = 1.1  # of a measured figure to the planned one


class PlanComparison:
    def __init__(self, recipe: Recipe, trial: Recipe, machine: Machine) -> None:
        self.machine = machine
        self.full_run = recipe.validate(Settings, recipe.values).run
        dtype = str(machine.dtype).removeprefix("torch.")
        self.trial = with_overrides(trial, [f"precision.compute={dtype}"])
        self.no_plan_reason = ""  # set if the recipe cannot be planned

    @cached_property
    def device(self) -> Device:
        """A device with no published rate is planned at the rate of its matrix products."""
        tflops = peak_tflops(self.machine.name) or next(products(self.machine)).figures["tflops"]
        if not self.machine.has_gpu:
            return Device(tflops, float("inf"))
        properties = torch.cuda.get_device_properties(self.machine.device)
        return Device(tflops, properties.total_memory / GIB)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.trial, self.machine.ranks.world, self.device)

    @cached_property
    def plan(self) -> dict[str, Any] | None:
        try:
            return self.planner.report()
        except UsageError as error:
            self.no_plan_reason = f"there is no plan to compare with: {error}"
            return None

    def memory(self, step_peak_bytes: int, reserved_bytes: int) -> Finding:
        peak, reserved = step_peak_bytes / GIB, reserved_bytes / GIB
        finding = Finding("memory", {"peak_gib": peak})
        if self.plan:
            finding.figures["planned_peak_gib"] = self.plan["step_peak_gib"]
        if self.machine.has_gpu:
            finding.figures |= {"reserved_gib": reserved, "device_gib": self.device.gib}
        finding.figures["host_gib"] = host_peak_bytes() / GIB
        finding.note = self.no_plan_reason or None
        if reserved > NEARLY_FULL * self.device.gib:
            finding.advice = f"the GPU is all but full; {self.advice_to_fit()}"
        elif self.plan and self.machine.has_gpu:
            finding.advice = self._memory_advice(self.plan, peak, reserved)
        return finding

    def _memory_advice(self, plan: dict[str, Any], peak: float, reserved: float) -> str | None:
        if (excess := reserved - plan["needed_gib"]) > 0:
            return (
                f"this takes {excess:.1f} GiB more than plan allows for: give plan and submit "
                f"--memory {self.device.gib - excess:.0f}"
            )
        if plan["room_for"] and peak < NOTABLE_RATIO * plan["step_peak_gib"]:
            return f"there is room to save gathers with {as_flags(plan['room_for'])}"
        return None

    def advice_to_fit(self) -> str:
        """Say what to set when the trial has run out of memory, or nearly."""
        if self.plan is None:
            return "try run.micro_batch=1, and then each role's recompute_every=1 and offload=true"
        remedy, changing = self.plan["remedy"], self.plan["changes_results"]
        if self.plan["fits"]:  # the plan was too low, so ask for a margin
            remedy, changing = self.planner.remedy_within(self.plan["needed_gib"] / NOTABLE_RATIO)
        if not remedy:
            return f"no setting saves enough here: it needs {'; or '.join(self.plan['other_ways'])}"
        advice = f"make room with {as_flags(remedy)}"
        return f"{advice}; {effect_on_results(changing)}" if changing else advice

    def step_time(self, seconds: float) -> Finding:
        finding = Finding("step time", {"step_seconds": seconds})
        if self.plan is None:
            return finding
        slowdown = seconds / self.plan["seconds_at_worst_exit"]
        trial = self.planner.outline.settings.run
        samples = self.full_run.steps * self.full_run.global_batch
        scale = samples / (trial.steps * trial.global_batch)
        mfu, hours = ASSUMED_MFU / slowdown, self.plan["gpu_hours"] * scale * slowdown
        finding.figures |= {
            "planned_seconds": self.plan["seconds_at_worst_exit"],
            "mfu": mfu,
            "device_hours": hours,
        }
        if self.machine.has_gpu and slowdown > NOTABLE_RATIO:
            finding.advice = (
                f"steps take {slowdown:.3g} times as long as planned: give plan --mfu {mfu:.2g}, "
                "and see where the time goes with --set 'plugins.profiler.steps=[2, 3]'"
            )
        return finding
