"""The Triton back end: prepares the kernels' inputs and launches them. It never waits for them."""

from typing import Any

import torch
import triton
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.vsa import kernels

READS_OUTPUT = True  # in the backward
TILE_TOKENS, HEAD_SIZES, DTYPES = 64, (64, 128), (torch.bfloat16, torch.float16)

# For each kernel and head size: the most work per program that spills no register on sm_80 or
# sm_90, and as many stages as leave room for two programs on an H100's multiprocessor.
# `benchmarks/vsa.py --tune` times the alternatives on a GPU.
SETTINGS: dict[tuple[str, int], dict[str, int]] = {
    ("forward", 64): {"num_warps": 4, "num_stages": 3},
    ("forward", 128): {"num_warps": 4, "num_stages": 3},
    ("query_gradient", 64): {"num_warps": 4, "num_stages": 3},
    ("query_gradient", 128): {"num_warps": 4, "num_stages": 3},
    ("key_value_gradients", 64): {"num_warps": 4, "num_stages": 3, "STEP": 32},
    ("key_value_gradients", 128): {"num_warps": 4, "num_stages": 3, "STEP": 32},
}


def refuse_unsupported(tile_tokens: int, head_size: int, dtype: torch.dtype) -> None:
    if tile_tokens != TILE_TOKENS or head_size not in HEAD_SIZES or dtype not in DTYPES:
        raise UsageError(
            f"VSA's Triton kernels take tiles of {TILE_TOKENS} tokens and heads of 64 or 128, in "
            f"bf16 or fp16, not {tile_tokens}, {head_size} and {dtype}; "
            "set plugins.vsa.backend = 'torch'"
        )


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    tokens: Tensor,
    sizes: Tensor,
    output: Tensor,
    log_sums: Tensor,
) -> None:
    refuse_unsupported(tokens.shape[1], query.shape[3], query.dtype)
    key, value = _tiled(key, tokens), _tiled(value, tokens)
    tensors = query, key, value, chosen, tokens, sizes, output, log_sums
    _launch("forward", query, chosen.shape[2], len(tokens), chosen.shape[3], *tensors)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    tokens: Tensor,
    sizes: Tensor,
    output: Tensor,
    log_sums: Tensor,
    gradient: Tensor,
    d_query: Tensor,
    d_key: Tensor,
    d_value: Tensor,
) -> None:
    deltas, (query_tiles, kept) = torch.empty_like(log_sums), chosen.shape[2:]
    query_tokens = tokens[:query_tiles]
    _launch(
        "query_gradient",
        *(query, query_tiles, len(tokens), kept),
        *(query, _tiled(key, tokens), _tiled(value, tokens), chosen, tokens, sizes),
        *(output, log_sums, gradient, deltas, d_query),
    )
    _launch(
        "key_value_gradients",
        *(key, len(tokens), query_tiles, kept),
        *(_tiled(query, query_tokens), key, value, *_choosers(chosen, len(tokens)), tokens, sizes),
        *(log_sums, _tiled(gradient, query_tokens), deltas, d_key, d_value),
    )


def _tiled(x: Tensor, tokens: Tensor) -> Tensor:
    return x.index_select(1, tokens.flatten())


def _choosers(chosen: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """Sort the query tiles by the key tiles that they chose. Also return each key tile's start."""
    batch, heads, _, kept = chosen.shape
    keys, places = chosen.flatten(2).sort(stable=True)
    numbers = torch.arange(tiles + 1, dtype=keys.dtype, device=keys.device).repeat(batch, heads, 1)
    return (places // kept).int(), torch.searchsorted(keys, numbers, out_int32=True)


def _launch(name: str, x: Tensor, tiles: int, others: int, kept: int, *tensors: Tensor) -> None:
    """A program takes one of the `tiles` of `x`, and loops over some of the `others`."""
    batch, length, heads, head_size = x.shape
    if max(tiles, others) * TILE_TOKENS * heads * head_size >= 2**31:
        raise UsageError("one sample is too large for VSA's kernels; raise parallel.sequence")
    constants: dict[str, Any] = {"D": head_size, "WIDEN": triton.knobs.runtime.interpret}
    numbers = head_size**-0.5, length, others, heads, kept
    getattr(kernels, name)[tiles, batch * heads](
        *tensors, *numbers, **constants, **SETTINGS[name, head_size]
    )
