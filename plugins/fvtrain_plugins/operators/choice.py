"""Chooses a run's operators and attention kernel, from two options of its family."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch

from fvtrain import Run
from fvtrain_plugins.api import is_dry
from fvtrain_plugins.operators import checking
from fvtrain_plugins.operators.attention import Attention, Backend, Gpu, activated, first_that_loads
from fvtrain_plugins.operators.fused import MAX_WIDTH, Fused
from fvtrain_plugins.operators.on_cpu import OnCpu
from fvtrain_plugins.operators.plain import PLAIN, Operators


@dataclass(frozen=True)
class Choice:
    table: tuple[str, ...]  # of the recipe, where the two options below are set
    operators: Literal["auto", "triton", "plain"]
    attention: Literal["auto"] | Backend

    def make(self, run: Run, heads: int, head_size: int) -> Operators:
        """Call it where the models are loaded: a login node has no GPU to ask."""
        attend = self._attention(run, head_size)
        if self.operators == "plain":
            return Operators(attend)
        if is_dry(run):  # it stands for a GPU
            return Fused(attend)
        if self.operators == "triton" or run.device.type == "cuda":
            self._check_triton(run, heads, head_size)
            return Fused(attend)
        compiles = any(role.options.compile for role in run.roles.values())
        if compiles or run.compute_dtype != torch.float32:
            return Operators(attend)
        return OnCpu(attend)

    def _attention(self, run: Run, head_size: int) -> Attention:
        key = (*self.table, "attention")
        if run.device.type != "cuda":
            if self.attention != "auto" and not is_dry(run):
                raise run.recipe.error(key, f"'{self.attention}' needs a GPU")
            return PLAIN.attend
        gpu = Gpu.at(run.device)
        if self.attention == "auto":
            attend = first_that_loads(gpu.usable(run.compute_dtype, head_size), gpu, run.note)
        elif obstacle := gpu.obstacle(self.attention, run.compute_dtype, head_size):
            raise run.recipe.error(key, f"'{self.attention}' cannot be used: {obstacle}")
        else:
            attend = activated(self.attention, gpu)
        checking.verify(
            f"{attend.backend} attention",
            lambda: _attention_errors(attend, head_size, run.compute_dtype, run.device),
            checking.TOLERANCE[torch.bfloat16],
            f"choose another {'.'.join(key)}; `fvtrain doctor` tries them all",
        )
        return attend

    def _check_triton(self, run: Run, heads: int, head_size: int) -> None:
        key = (*self.table, "operators")
        if run.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise run.recipe.error(key, "'triton' needs a GPU")
        if find_spec("triton") is None or heads * head_size > MAX_WIDTH:
            problem = f"needs Triton, and a width of at most {MAX_WIDTH}; set it to 'plain'"
            raise run.recipe.error(key, problem)
        checking.verify(
            "the Triton operators",
            lambda: _fused_errors(heads, head_size, run.compute_dtype, run.device),
            checking.TOLERANCE[run.compute_dtype],
            f"--set {'.'.join(key)}=plain turns them off",
        )


@cache
def _fused_errors(
    heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    return checking.errors(Fused(), heads, head_size, dtype, device)


@cache
def _attention_errors(
    attend: Attention, head_size: int, dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    return {
        f"{keys} keys": checking.attention_error(attend, head_size, dtype, device, keys)
        for keys in checking.KEY_COUNTS
    }
