"""Block-sparse attention as a PyTorch operator, so that compiling, faking and counting work."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

BACKENDS = {"torch": "fvtrain_plugins.vsa.gathered", "triton": "fvtrain_plugins.vsa.launch"}


@torch.library.custom_op("fvtrain::block_sparse_attention", mutates_args=())
def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    tokens: Tensor,
    sizes: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Attention over [B, tokens, heads, D], where each query tile sees its `chosen` key tiles.

    `chosen` is [B, heads, tiles, k]; `tokens` and `sizes` are the keys' `Tiling`'s. Where queries
    are fewer, they have its first tiles. The second result, [B, heads, tiles, slots], is each row's
    log-sum-exp, for the back end's own backward.
    """
    output, log_sums = _allocate(query, key, value, chosen, tokens, sizes, backend)
    inputs = (x.contiguous() for x in (query, key, value, chosen))
    import_module(BACKENDS[backend]).forward(*inputs, tokens, sizes, output, log_sums)
    return output, log_sums


@torch.library.custom_op("fvtrain::block_sparse_attention_backward", mutates_args=())
def block_sparse_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    tokens: Tensor,
    sizes: Tensor,
    output: Tensor | None,
    log_sums: Tensor,
    gradient: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    results = _allocate_gradients(query, key)
    inputs = (query, key, value, chosen, tokens, sizes, output, log_sums, gradient)
    dense = (None if x is None else x.contiguous() for x in inputs)
    import_module(BACKENDS[backend]).backward(*dense, *results)
    return results


def _allocate(
    query: Tensor, key: Tensor, value: Tensor, chosen: Tensor, tokens: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    exact = torch.promote_types(query.dtype, torch.float32)
    log_sums = query.new_empty((*chosen.shape[:3], tokens.shape[1]), dtype=exact)
    return query.new_empty(query.shape), log_sums


def _allocate_gradients(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.backend = inputs
    needed = import_module(BACKENDS[ctx.backend]).READS_OUTPUT
    ctx.save_for_backward(*tensors, output[0] if needed else None, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = block_sparse_attention_backward(*ctx.saved_tensors, gradient, ctx.backend)
    return *gradients, None, None, None, None


block_sparse_attention.register_fake(_allocate)
block_sparse_attention_backward.register_fake(_allocate_gradients)
block_sparse_attention.register_autograd(_backward, setup_context=_save_context)


def _flops(query: torch.Size, key: Any, value: Any, chosen: torch.Size, *_: Any, **__: Any) -> int:
    """Useful work: the kept share of dense attention's. Padding is not counted."""
    batch, tokens, heads, head_size = query
    return 4 * batch * heads * head_size * tokens**2 * chosen[3] // chosen[2]


def _backward_flops(*shapes: Any, **_: Any) -> int:
    return 2 * _flops(*shapes)


register_flop_formula(torch.ops.fvtrain.block_sparse_attention)(_flops)
register_flop_formula(torch.ops.fvtrain.block_sparse_attention_backward)(_backward_flops)
