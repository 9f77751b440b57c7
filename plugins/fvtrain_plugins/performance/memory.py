"""Measures the memory that tensors take."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass
class Peak:
    added_bytes: int = 0


@contextmanager
def measuring_peak(device: torch.device) -> Iterator[Peak]:
    """Measure the peak of allocated memory within the block, above the level at its start."""
    peak = Peak()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.added_bytes = torch.cuda.max_memory_allocated(device) - before
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        recording.toggle_collection_dynamic(False, [ProfilerActivity.CPU])  # memory alone
        yield peak
    events = recording.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak.added_bytes = max(accumulate(change for _, change in changes), default=0)
