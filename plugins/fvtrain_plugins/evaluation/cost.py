"""Counts the floating-point operations of sampling."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from fvtrain import Run


def count_flops(run: Run, work: Callable[[], object]) -> float:
    """Count the FLOPs of `work`'s matrix products: by the models' `work`, or else by PyTorch."""
    modules = {role.module for role in run.roles.values() if role.is_loaded}
    if not all(hasattr(module, "work") for module in modules):
        from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

        cpu_sdpa = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        with FlopCounterMode(display=False, custom_mapping={cpu_sdpa: _attention}) as counter:
            work()
        return float(counter.get_total_flops())

    counts = []

    def count(module: Any, inputs: tuple[Any, ...], extras: dict[str, Any]) -> None:
        counts.append(module.work(*inputs, **extras).flops)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(count, with_kwargs=True))
        work()
    return float(sum(counts))


def _attention(query: Sequence[int], key: Sequence[int], *_: object, **__: object) -> int:
    """Count from the shapes, as PyTorch counts its CPU attention as nothing."""
    return 4 * torch.Size(query).numel() * key[2]
