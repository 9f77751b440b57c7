"""The `perf` plugin: throughput and useful FLOPs, by role. It reads shapes, never values."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import PositiveFloat

from fvtrain import Options, Role, Run, hookimpl
from fvtrain_plugins.api import on_model_call
from fvtrain_plugins.performance.devices import peak_tflops

ALWAYS_KNOWN = ("steps_per_sec", "samples_per_sec", "forward_calls", "backward_forwards")


class Perf:
    """Logs `perf/…`. A call that learns counts three times, and recomputation not at all."""

    kind = "observer"
    provides = ("monitor",)

    class Options(Options):
        peak_tflops: PositiveFloat | None = None
        """A GPU's dense bf16 peak. Unset: by the device's name; an unknown one gets no MFU."""

    def __init__(self, options: Options) -> None:
        self.peak = options.peak_tflops
        self.totals: dict[str, Counter[str]] | None = None  # by role, while a step runs
        self.warned = self.incomplete = False
        self.counted_steps, self.flops = 0, 0  # of the whole run, on all ranks
        # Times stay out of the state, so that equal runs have equal checkpoints.
        self.job_steps, self.job_seconds = 0, 0.0

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return {"counted_steps": self.counted_steps, "flops": self.flops}

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counted_steps, self.flops = state["counted_steps"], state["flops"]

    @hookimpl
    def on_start(self, run: Run) -> None:
        if self.peak is None and run.device.type == "cuda":
            self.peak = peak_tflops(torch.cuda.get_device_name(run.device))

    @hookimpl(tryfirst=True)
    def before_step(self, run: Run) -> None:
        self.run, self.totals, self.incomplete = run, defaultdict(Counter), False

    @on_model_call.impl
    def count(self, role: Role, inputs: tuple[Any, ...], extras: Mapping[str, Any]) -> None:
        if self.totals is None:
            return
        total, passes = self.totals[role.name], self._passes(role, inputs)
        total.update(forward_calls=1, backward_forwards=int(passes > 1))
        with self._never_failing():
            module: Any = role.module
            work = module.work(*inputs, **extras)
            work.flops *= passes
            total.update(vars(work))

    def _passes(self, role: Role, inputs: tuple[Any, ...]) -> int:
        """Count a call's work in forward passes: itself, and the input and weight gradients."""
        if not torch.is_grad_enabled():
            return 1
        if role.learns_from(self.run.phase):
            return 3
        return 2 if any(getattr(tensor, "requires_grad", False) for tensor in inputs) else 1

    @hookimpl(tryfirst=True)
    def after_step(self, run: Run) -> None:
        totals, self.totals = self.totals or {}, None
        with self._never_failing():
            metrics = self._metrics(run, {name: Counter[str]() for name in run.roles} | totals)
            metrics |= self._add_to_the_cost(run, sum(total["flops"] for total in totals.values()))
            run.metrics |= {f"perf/{name}": value for name, value in metrics.items()}

    def _add_to_the_cost(self, run: Run, flops: int) -> dict[str, float]:
        """Return sums over all steps, logged or not: the run's work, and this job's time."""
        self.job_steps += 1
        self.job_seconds += run.metrics["step_time_s"]
        cost = {
            "job/steps": self.job_steps,
            "job/seconds": self.job_seconds,
            "job/devices": run.ranks.world,
        }
        if not self.incomplete:
            self.counted_steps += 1
            self.flops += flops * run.ranks.data_ranks
        if self.flops and self.counted_steps == run.step:
            cost["run/tflop"] = self.flops / 1e12
        return cost

    def _metrics(self, run: Run, totals: dict[str, Counter[str]]) -> dict[str, float]:
        seconds, overall = run.metrics["step_time_s"], sum(totals.values(), Counter())
        per_second = run.ranks.data_ranks / seconds
        to_tflops = per_second / run.ranks.world / 1e12
        metrics = {
            "steps_per_sec": 1 / seconds,
            "samples_per_sec": run.batches(run.step)[-1][0].update_size / seconds,
            "model_forward_calls": overall["forward_calls"],
            "causal_chunks": overall["chunks"],
            "query_latent_frames_per_sec": overall["frames"] * per_second,
            "query_tokens_per_sec": overall["tokens"] * per_second,
        }
        if overall["flops"]:
            metrics["attention_density"] = overall["pairs"] / max(1, overall["dense_pairs"])
            metrics["estimated_tflops_per_gpu"] = overall["flops"] * to_tflops
        if overall["flops"] and self.peak:
            metrics["peak_tflops_per_gpu"] = self.peak
            metrics["estimated_mfu"] = overall["flops"] * to_tflops / self.peak
        for name, total in totals.items():
            metrics |= {
                f"role/{name}/forward_calls": total["forward_calls"],
                f"role/{name}/backward_forwards": total["backward_forwards"],
                f"role/{name}/causal_chunks": total["chunks"],
                f"role/{name}/estimated_tflops_per_gpu": total["flops"] * to_tflops,
            }
        if self.incomplete:  # a sum that lacks some calls would be mistaken for the total
            return {name: value for name, value in metrics.items() if name.endswith(ALWAYS_KNOWN)}
        return metrics

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a fault in a metric must not stop training
            if not self.warned:
                self.run.note(f"perf: its figures are incomplete, and training goes on: {error!r}")
            self.warned = self.incomplete = True
