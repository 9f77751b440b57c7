"""Turns the change from a base to a fully trained model into low-rank factors and differences."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fvtrain import Random, UsageError
from fvtrain.errors import listed
from fvtrain.tensors.lazy import LazyTensor
from fvtrain_plugins.weights.overlays import Factors, Overlay

# Of the randomised SVD (Halko et al., arXiv 0909.4061). An exact one of a 14B layer takes minutes.
SPARE_COLUMNS, POWER_ITERATIONS = 32, 4


class Extraction:
    """Computes `overlay`'s tensors as they are written. Call `summary` only after that."""

    def __init__(
        self,
        base: Mapping[str, Tensor],
        student: Mapping[str, Tensor],
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.base, self.student, self.rank = base, student, rank
        self.dtype, self.device = dtype, device
        # Squared norms by tensor: of its change, and of what the file misses of that.
        self.changes: dict[str, float] = {}
        self.errors: dict[str, float] = {}
        self._factors = lru_cache(maxsize=1)(self._factorised)
        misfits = [n for n, x in student.items() if n not in base or base[n].shape != x.shape]
        if misfits := misfits or sorted(base.keys() - student.keys()):
            raise UsageError(f"the student and its base differ in {listed(misfits, 3)}")

    def overlay(self) -> Overlay:
        overlay = Overlay("the extracted adapter")
        for name, weight in self.student.items():
            if weight.ndim == 2 and name.endswith(".weight"):
                (outputs, inputs), rank = weight.shape, min(self.rank, *weight.shape)
                down, up = (
                    LazyTensor(shape, self.dtype, partial(self._factor, name, side))
                    for side, shape in enumerate([(rank, inputs), (outputs, rank)])
                )
                overlay.factors[name] = Factors(down, up, 1.0)
            else:
                read = partial(self._difference, name)
                overlay.differences[name] = LazyTensor(weight.shape, self.dtype, read)
        return overlay

    def summary(self) -> str:
        total = sum(self.changes.values())
        kept = {n: 1 - self.errors[n] / change for n, change in self.changes.items() if change}
        worst = min(kept, key=kept.__getitem__)
        return (
            f"rank {self.rank} keeps {1 - sum(self.errors.values()) / total:.1%} of the change, by "
            f"its squared norm. The least is {kept[worst]:.1%}, in {worst}"
        )

    def share_in_modulations(self) -> float:
        """Return the modulations' share of the change. ComfyUI and diffusers patch only layers."""
        names = (name for name in self.changes if not name.endswith((".weight", ".bias")))
        return sum(self.changes[name] for name in names) / sum(self.changes.values())

    def _change(self, name: str) -> Tensor:
        """Subtract in fp32, as a distillation's changes are near the resolution of bf16."""
        return self.student[name].to(self.device).float() - self.base[name].to(self.device).float()

    def _difference(self, name: str, rows: Any) -> Tensor:
        change = self._change(name)
        stored = change.to(self.dtype)
        self._record(name, change, change - stored.float())
        return stored[rows].cpu()

    def _factor(self, name: str, side: int, rows: Any) -> Tensor:
        return self._factors(name)[side][rows]

    def _factorised(self, name: str) -> tuple[Tensor, Tensor]:
        change = self._change(name)
        if (columns := self.rank + SPARE_COLUMNS) * 4 > min(change.shape):
            left, values, right = torch.linalg.svd(change, full_matrices=False)
        else:
            with Random("extraction", name).seeded():
                left, values, right = torch.svd_lowrank(change, columns, POWER_ITERATIONS)
            right = right.mT
        roots = values[: self.rank].sqrt()
        down = (roots[:, None] * right[: self.rank]).to(self.dtype)
        up = (left[:, : self.rank] * roots).to(self.dtype)
        self._record(name, change, torch.addmm(change, up.float(), down.float(), alpha=-1))
        return down.cpu(), up.cpu()

    def _record(self, name: str, change: Tensor, missed: Tensor) -> None:
        self.changes[name], self.errors[name] = (x.norm().item() ** 2 for x in (change, missed))
