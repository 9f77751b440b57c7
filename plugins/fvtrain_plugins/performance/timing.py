"""Times work on a device."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def synchronized_time(device: torch.device) -> float:
    """Read the clock once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    started = synchronized_time(device)
    work()
    return synchronized_time(device) - started


def median_seconds(
    variants: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Time the variants in turn, so that a busy machine slows them alike. One round warms up."""
    times = [[seconds(work, device) for work in variants.values()] for _ in range(rounds + 1)]
    return dict(zip(variants, map(statistics.median, zip(*times[1:], strict=True)), strict=True))
