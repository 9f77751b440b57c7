"""Sparse attention: a coarse branch over tiles chooses where a fine one over tokens looks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fvtrain_plugins.vsa.op import block_sparse_attention
from fvtrain_plugins.vsa.tiles import Tiling


def kept_tiles(sparsity: float, tiles: int) -> int:
    """Round as FastVideo does, so that its checkpoints see the pattern they were trained with."""
    return max(1, min(tiles, math.ceil((1 - sparsity) * tiles)))


class SparseAttention:
    """One forward's pattern. It is fixed, so recomputation never sees a later sparsity."""

    def __init__(
        self,
        tiling: Tiling,
        sparsity: float,
        backend: str,
        repeated: Callable[[int], Tiling] | None = None,
    ) -> None:
        """For a causal model `tiling` is a chunk's, and `repeated` gives that of several chunks."""
        self.tiling, self.repeated = tiling, repeated
        self.sparsity, self.backend = sparsity, backend
        self.kept = self.kept_of(1)

    def kept_of(self, chunks: int) -> int:
        """Return how many key tiles a query tile keeps, if it sees that many chunks."""
        return kept_tiles(self.sparsity, chunks * self.tiling.count)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, gate: Tensor) -> Tensor:
        """All are [B, heads, tokens, D]. The keys and values may be those of several chunks."""
        tiling, chunks = self.tiling, key.shape[2] // query.shape[2]
        # Torch 2.11 cannot trace a partial's truth, and would leave the whole block uncompiled.
        key_tiling = tiling if self.repeated is None or chunks <= 1 else self.repeated(chunks)
        query, key, value, gate = (x.transpose(1, 2) for x in (query, key, value, gate))
        mean_query, mean_key, mean_value = (
            _tile_sums(x, tiles).transpose(1, 2) / tiles.sizes[:, None]
            for x, tiles in ((query, tiling), (key, key_tiling), (value, key_tiling))
        )
        scores = mean_query @ mean_key.mT / math.sqrt(query.shape[-1])
        coarse = (scores.softmax(-1) @ mean_value).transpose(1, 2)
        # Unlike topk, a stable sort gives ties to the lower tile on every device.
        ranked = scores.detach().argsort(dim=-1, descending=True, stable=True)
        chosen = ranked[..., : self.kept_of(chunks)].int()
        # First, so that the gate's gradient comes after the fine branch's buffers are freed.
        gated = _gated(gate, coarse, tiling)
        fine, _ = block_sparse_attention(
            query, key, value, chosen, key_tiling.tokens, key_tiling.sizes, self.backend
        )
        return gated.add_(fine).transpose(1, 2)


# Autograd's own versions of these two would keep, or scatter into, a further full-size tensor.


class _TileSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tiling: Tiling) -> Tensor:
        ctx.tiling, ctx.dtype = tiling, x.dtype
        return tiling.sums(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.tiling.spread(gradient.to(ctx.dtype)), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, coarse: Tensor, tiling: Tiling) -> Tensor:
        ctx.tiling = tiling
        ctx.save_for_backward(gate, coarse)
        spread = tiling.spread(coarse.type_as(gate))
        # Compiled by torch 2.11, a result made in place would lose its gradient.
        return spread * gate if torch.compiler.is_compiling() else spread.mul_(gate)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, coarse = ctx.saved_tensors
        coarse_gradient = ctx.tiling.sums(gradient * gate)
        return ctx.tiling.spread(coarse.type_as(gate)).mul_(gradient), coarse_gradient, None


def _tile_sums(x: Tensor, tiling: Tiling) -> Tensor:
    sums: Tensor = _TileSums.apply(x, tiling)  # type: ignore[no-untyped-call, unused-ignore]
    return sums


def _gated(gate: Tensor, coarse: Tensor, tiling: Tiling) -> Tensor:
    gated: Tensor = _Gated.apply(gate, coarse, tiling)  # type: ignore[no-untyped-call, unused-ignore]
    return gated
