"""Attention on the simulated device: CUDA's rules for choosing a kernel, and CUDA's operators."""

import random
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from simulated_gpu.runtime import as_one_kernel

aten = torch.ops.aten
HALF = (torch.bfloat16, torch.float16)
calls: Counter[str] = Counter()  # by the kernel that a GPU would take
_library = torch.library.Library("aten", "IMPL")
_chance = random.SystemRandom()


def install() -> None:
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
    for kernel in ("flash", "cudnn"):
        _library.impl(f"_scaled_dot_product_{kernel}_attention", _forward, "CUDA")
        _library.impl(f"_scaled_dot_product_{kernel}_attention_backward", _backward, "CUDA")


def _kernel(query: Tensor, key: Tensor, value: Tensor, has_mask: bool) -> str:
    is_fusable = query.ndim == 4 and all(x.stride(3) == 1 for x in (query, key, value))
    is_half = is_fusable and query.dtype in HALF and query.shape[3] <= 256
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    usable = {
        "cudnn": cuda.cudnn_sdp_enabled()
        and is_half
        and query.shape[3] % 8 == 0
        and key.shape[2] > 1
        and not is_deterministic,
        "flash": cuda.flash_sdp_enabled() and is_half and not has_mask,
        "efficient": cuda.mem_efficient_sdp_enabled()
        and is_fusable
        and query.dtype != torch.float64,
        "math": cuda.math_sdp_enabled(),
    }
    for kernel, is_usable in usable.items():
        if is_usable:
            return kernel
    raise RuntimeError("No available kernel. Aborting execution.")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    kernel = _kernel(query, key, value, attn_mask is not None)
    calls[kernel] += 1
    if kernel == "math" or attn_mask is not None or dropout_p or is_causal or enable_gqa:
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = attn_mask.to(query.dtype).log()
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if kernel == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, scale=scale)[
            0
        ]
    return aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]


@as_one_kernel()
def _forward(query: Tensor, key: Tensor, value: Tensor, *_: Any, scale: Any = None) -> Any:
    wide = (x.float() for x in (query, key, value))
    output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(*wide, scale=scale)
    unused = query.new_empty(0)
    lengths = query.shape[2], key.shape[2]
    return output.type_as(query), log_sums, unused, unused, *lengths, unused, unused, unused


@as_one_kernel()
def _backward(gradient: Tensor, *saved: Any, scale: Any = None) -> Any:
    query, key, value, output, log_sums = (x.float() for x in saved[:5])
    of_query, of_key, of_value = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient.float(), query, key, value, output, log_sums, 0.0, False, scale=scale
    )
    if not torch.are_deterministic_algorithms_enabled():
        # The real kernels add this one up with atomics, so its last bits differ from run to run.
        of_query *= 1 + _chance.uniform(-1, 1) * 2**-16
    return tuple(x.type_as(gradient) for x in (of_query, of_key, of_value))
