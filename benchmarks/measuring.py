"""Hardware names and memory measurement that the benchmarks share."""

import platform
from collections.abc import Callable

import torch

from fvtrain_plugins.performance.memory import measuring_peak


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the peak of allocated memory during `work`, above the level before it."""
    with measuring_peak(device) as peak:
        work()
    return peak.added_bytes
