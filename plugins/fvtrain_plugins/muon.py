"""Muon (Jordan et al., 2024) for the matrices of a model's blocks, and Adam for the rest.

`torch.optim.Muon` works matrix by matrix in bf16, which most CPUs emulate. This one takes all
matrices of a shape at once, in fp32. It needs whole matrices, so it runs in one process.
"""

from collections import defaultdict
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fvtrain import Options, Run, UsageError, hookimpl, local

MOMENTUM = 0.95


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [N, rows, columns] towards 1, by Newton–Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class MuonWithAdam(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], options: Any, gain: float) -> None:
        super().__init__(groups, betas=options.betas, eps=options.eps, fused=True)
        self.gain = gain

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for name, weight in zip(group["param_names"], group["params"], strict=True):
                if weight.grad is not None and weight.ndim == 2 and name.startswith("blocks."):
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"] * self.gain, group["weight_decay"])
        super().step()

    def _update(self, weights: list[Any], rate: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        # FSDP wraps them to cast or offload, but with one rank each part is the whole matrix.
        values = [local(weight) for weight in weights]
        gradients = [local(weight.grad) for weight in weights]
        momenta = [local(self.state[weight]["momentum"]) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        updates = orthogonalise(torch.stack(gradients).lerp_(torch.stack(momenta), MOMENTUM))
        rows, columns = weights[0].shape
        torch._foreach_mul_(values, 1 - rate * decay)
        torch._foreach_add_(values, list(updates), alpha=-rate * max(1, rows / columns) ** 0.5)
        for weight in weights:
            weight.grad = None  # so that Adam passes it over


class Muon:
    """Offers `optimizer = "muon"` to roles, in a single process."""

    provides = ("optimizer.muon",)

    class Options(Options):
        gain: PositiveFloat = 2.0
        """Muon's rate on block matrices, over the group's rate, which Adam uses."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        if run.ranks.world > 1 and any(r.options.optimizer == "muon" for r in run.roles.values()):
            raise UsageError(
                "Muon needs whole matrices: run one process, or use optimizer = 'adamw'"
            )

    def make_optimizer(self, groups: list[dict[str, Any]], options: Any) -> torch.optim.Optimizer:
        return MuonWithAdam(groups, options, self.options.gain)
