"""Timing and memory measurement that the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from fvtrain_plugins.performance.memory import measuring_peak


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def median_seconds(
    rivals: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """The rivals take turns, so that a busy machine slows them alike. A first round warms up."""
    times = [[seconds(work, device) for work in rivals.values()] for _ in range(rounds + 1)]
    return dict(zip(rivals, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` adds to what the allocator has handed out."""
    with measuring_peak(device) as peak:
        work()
    return peak.added_bytes
