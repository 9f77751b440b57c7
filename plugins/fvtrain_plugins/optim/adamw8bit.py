"""AdamW with both moments in 8 bits (Dettmers et al., arXiv 2110.02861), by torchao's update.

torchao's own optimizer keeps its state in a tensor subclass, with blocks that depend on the
sharding. Here it is plain tensors whose blocks lie within a row, so it resumes in any layout.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from fvtrain import Run, UsageError, hookimpl, local
from fvtrain.parallel.ranks import zeros_by_rows
from fvtrain_plugins.api import is_dry

NAME = "adamw8bit"
LARGEST_BLOCK, SMALLEST_BLOCK = 256, 16  # the values that share a scale
FEWEST_VALUES = 4096  # of a weight whose moments are quantised
FEWEST_COMPILED = 2**20  # below this, compiling takes longer than it saves
MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign


class QuantisedAdamW(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], options: Any) -> None:
        super().__init__(groups, {"betas": options.betas, "eps": options.eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        state = self.state[weight] = self.state[weight] or _new_state(weight)
        state["step"] += 1
        values = local(weight)
        if is_fake(values) or not values.numel():  # a plan needs only the state
            return
        moments = [_moment(state, name) for name in MOMENTS]
        rate = torch.full((), group["lr"], device=values.device)
        update = _adam(compiled=weight.numel() >= FEWEST_COMPILED)
        settings = (rate, *group["betas"], group["weight_decay"], group["eps"])
        update(values, local(weight.grad), state["step"], *moments, None, *settings, True, False)


def _new_state(weight: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), device=local(weight).device)}
    row = math.prod(weight.shape[1:])
    block = math.gcd(row, LARGEST_BLOCK)
    for name in MOMENTS:
        if weight.numel() >= FEWEST_VALUES and block >= SMALLEST_BLOCK:
            state[name] = torch.zeros_like(weight, dtype=torch.uint8)
            state[f"{name}_scale"] = zeros_by_rows(weight, row // block, torch.float32)
        else:
            state[name] = torch.zeros_like(weight)
    return state


def _moment(state: dict[str, Tensor], name: str) -> Tensor:
    from torchao.optim.subclass_8bit import OptimState8bit

    values, is_signed = local(state[name]), MOMENTS[name]
    if f"{name}_scale" not in state:
        return values
    scales = local(state[f"{name}_scale"]).view(-1)
    table = _code_table(is_signed, values.device)
    moment: Tensor = OptimState8bit(values, scales, table, is_signed, torch.float32)
    return moment


@cache
def _code_table(is_signed: bool, device: torch.device) -> Tensor:
    from torchao.optim.quant_utils import create_dynamic_map

    return torch.tensor(create_dynamic_map(signed=is_signed)).to(device, non_blocking=True)


@cache
def _adam(compiled: bool) -> Callable[..., None]:
    from torchao.optim.adam import single_param_adam

    update: Callable[..., None] = single_param_adam
    if compiled:
        torch._dynamo.config.recompile_limit = 256  # once for each shape
        update = torch.compile(update, fullgraph=True, dynamic=False)
    return update


class AdamW8bit:
    """Offers `optimizer = "adamw8bit"` to roles. Its state takes a quarter of AdamW's memory."""

    provides = (f"optimizer.{NAME}",)

    @hookimpl
    def check(self, run: Run) -> None:
        if not any(role.options.optimizer == NAME for role in run.roles.values()):
            run.note_unused(run.key_of(self), f'no role has optimizer = "{NAME}"')
        elif run.training and not is_dry(run) and not find_spec("torchao"):
            raise UsageError(f"{NAME} needs torchao: pip install 'fvtrain[8bit]'")

    def make_optimizer(self, groups: list[dict[str, Any]], options: Any) -> torch.optim.Optimizer:
        return QuantisedAdamW(groups, options)
