"""The `Machine` that a check gets, and the `Finding`s that it yields."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from fvtrain.parallel.ranks import Ranks
from fvtrain_plugins.performance.devices import peak_tflops
from fvtrain_plugins.performance.timing import median_seconds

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
        """Return a call's median time. On a GPU the host may run ahead, as in training."""
        calls = 10 if self.has_gpu else 1

        def repeat() -> None:
            for _ in range(calls):
                work()

        return median_seconds({"work": repeat}, self.device, ROUNDS)["work"] / calls

    def rate(self, flops: float, seconds: float) -> dict[str, float]:
        figures = {"ms": 1000 * seconds, "tflops": flops / seconds / 1e12}
        if self.has_gpu and (peak := peak_tflops(self.name)):
            figures["share_of_peak"] = figures["tflops"] / peak
        return figures

    def report(self, findings: list[Finding]) -> dict[str, Any]:
        return {
            "device": self.name,
            "ranks": self.ranks.world,
            "torch": torch.__version__,
            "sound": not any(finding.problem for finding in findings),
            "findings": [asdict(finding) for finding in findings],
        }


def compared(name: str, error: float, tolerance: float, remedy: str) -> Finding:
    """Report a kernel's error against the plain path, as a problem if it is too large."""
    if error <= tolerance:
        return Finding(name, {"error": error})
    problem = f"it differs from the plain path by {error:.2g}, and {tolerance:g} is allowed"
    return Finding(name, problem=problem, advice=remedy)
