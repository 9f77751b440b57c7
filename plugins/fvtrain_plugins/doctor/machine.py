"""What an examination gets, and what it reports."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fvtrain.parallel.ranks import Ranks
from fvtrain_plugins.performance.devices import peak_tflops

ROUNDS = 5


@dataclass
class Finding:
    name: str
    figures: dict[str, float] = field(default_factory=dict)
    problem: str | None = None  # what is wrong, which fails the command
    advice: str | None = None  # what to set
    note: str | None = None
    skipped: bool = False


@dataclass
class Machine:
    ranks: Ranks
    dtype: torch.dtype  # that a run would compute in

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.has_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"CPU, {torch.get_num_threads()} threads"

    def seconds(self, work: Callable[[], object]) -> float:
        """The median time of one call. On a GPU the host may run ahead, as it does in training."""
        calls, times = 10 if self.has_gpu else 1, []
        for _ in range(1 + ROUNDS):  # the first warms up
            self._wait()
            started = time.perf_counter()
            for _ in range(calls):
                work()
            self._wait()
            times.append((time.perf_counter() - started) / calls)
        return statistics.median(times[1:])

    def rate(self, flops: float, seconds: float) -> dict[str, float]:
        figures = {"ms": 1000 * seconds, "tflops": flops / seconds / 1e12}
        if self.has_gpu and (peak := peak_tflops(self.name)):
            figures["share_of_peak"] = figures["tflops"] / peak
        return figures

    def _wait(self) -> None:
        if self.has_gpu:
            torch.cuda.synchronize(self.device)


def compared(name: str, error: float, tolerance: float, remedy: str) -> Finding:
    if error <= tolerance:
        return Finding(name, {"error": error})
    problem = f"it differs from the plain path by {error:.2g}, and {tolerance:g} is allowed"
    return Finding(name, problem=problem, advice=remedy)
