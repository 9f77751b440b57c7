"""Muon (Jordan et al., 2024) for the matrices of a model's blocks, and Adam for the rest.

`torch.optim.Muon` works matrix by matrix in bf16, which most CPUs emulate. This one takes all
matrices of a shape at once, in fp32. It needs whole matrices, so ranks that shard a model gather
each update, and every rank orthogonalises it.
"""

from collections import defaultdict
from typing import Any, cast

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from fvtrain import Options, Run, hookimpl, local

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


def _orthogonalise_shards(direction: DTensor) -> Tensor:
    """Return this rank's rows of the result. An offloaded matrix is gathered on the device."""
    mesh = direction.device_mesh
    whole = cast(DTensor, direction.to(mesh.device_type)).full_tensor()
    update = orthogonalise(whole[None])[0]
    shards = distribute_tensor(update, mesh, direction.placements, src_data_rank=None)
    return local(shards).to(local(direction).device)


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
        values = [local(weight) for weight in weights]
        gradients = [local(weight.grad) for weight in weights]
        momenta = [local(self.state[weight]["momentum"]) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        # FSDP also wraps a matrix only to cast or offload it, and then its one part is whole.
        if isinstance(weights[0], DTensor) and weights[0].device_mesh.size(-1) > 1:
            updates = [_orthogonalise_shards(weight.grad) for weight in weights]
        else:
            updates = list(orthogonalise(torch.stack(gradients)))
        rows, columns = weights[0].shape
        torch._foreach_mul_(values, 1 - rate * decay)
        torch._foreach_add_(values, updates, alpha=-rate * max(1, rows / columns) ** 0.5)
        for weight in weights:
            weight.grad = None  # so that Adam skips it


class Muon:
    """Offers `optimizer = "muon"` to roles."""

    provides = ("optimizer.muon",)

    class Options(Options):
        gain: PositiveFloat = 2.0
        """Muon's learning rate for block matrices, as a multiple of the rate that Adam uses."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        if not any(role.options.optimizer == "muon" for role in run.roles.values()):
            run.note_unused(run.key_of(self), 'no role has optimizer = "muon"')

    def make_optimizer(self, groups: list[dict[str, Any]], options: Any) -> torch.optim.Optimizer:
        return MuonWithAdam(groups, options, self.options.gain)
