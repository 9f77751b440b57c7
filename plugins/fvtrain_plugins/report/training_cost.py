"""What a run's steps have cost, from the totals that the `perf` plugin logs."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

NAMES = ("train_tflop", "train_seconds", "device_hours")


class Cost(NamedTuple):
    values: dict[str, float]  # those of `NAMES` that the log allows
    estimated: set[str]  # those with unrecorded steps, which count as the others' mean


class _Span(NamedTuple):
    """What the steps after `start` and up to `end` took."""

    start: int
    end: int
    amount: float


class CostLog:
    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.spans: dict[str, list[_Span]] = {name: [] for name in NAMES}

    def add(self, step: int, entry: Mapping[str, Any]) -> None:
        """An entry with no totals, as older runs have, tells only of its own step."""
        seconds, rate = entry.get("step_time_s"), entry.get("perf/estimated_tflops_per_gpu")
        if _is_number(total := entry.get("perf/run/tflop")):
            self.spans["train_tflop"].append(_Span(0, step, total))
        elif _is_number(seconds) and _is_number(rate):
            self.spans["train_tflop"].append(_Span(step - 1, step, rate * seconds * self.devices))
        job = [entry.get(f"perf/job/{name}") for name in ("steps", "seconds", "devices")]
        times: list[Any] = job if all(map(_is_number, job)) else [1, seconds, self.devices]
        if all(map(_is_number, times)):
            steps, spent, devices = times
            self.spans["train_seconds"].append(_Span(step - steps, step, spent))
            self.spans["device_hours"].append(_Span(step - steps, step, spent * devices / 3600))

    def until(self, step: int) -> Cost:
        values, estimated = {}, set()
        for name, spans in self.spans.items():
            count = bisect_right(spans, step, key=lambda span: span.end)
            latest = {span.start: span for span in spans[:count]}.values()
            if known := sum(span.end - span.start for span in latest):
                values[name] = sum(span.amount for span in latest) * (step / known)
                if known != step:
                    estimated.add(name)
        return Cost(values, estimated)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float)
