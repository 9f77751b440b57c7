"""Compares a back end with dense attention under a mask, in values and gradients."""

from functools import cache

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.operators.checking import largest_error, outcomes
from fvtrain_plugins.vsa.op import block_sparse_attention
from fvtrain_plugins.vsa.tiles import Tiling

GRID, TILE = (5, 6, 7), (4, 4, 4)  # with partial tiles on every axis
HEADS, KEPT = 2, 3
REMEDY = "--set plugins.vsa.backend=torch"


@cache
def sparse_error(backend: str, head_size: int, dtype: torch.dtype, device: torch.device) -> float:
    tiling = Tiling(GRID, TILE, device)
    tiles, tile_of = tiling.count, tiling.tile_of_token
    chosen = Random("tiles").normal((1, HEADS, tiles, tiles)).argsort(3)[..., :KEPT].to(device)
    sees = torch.zeros(1, HEADS, tiles, tiles, dtype=torch.bool, device=device)
    mask = sees.scatter_(3, chosen, True)[:, :, tile_of][:, :, :, tile_of]

    def sparse(_: object, *inputs: Tensor) -> Tensor:
        pattern = (chosen.int(), tiling.tokens, tiling.sizes)
        output: Tensor = block_sparse_attention(*inputs, *pattern, backend)[0]
        return output

    def masked(_: object, *inputs: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in inputs)
        scores = (query @ key.mT * head_size**-0.5).masked_fill(~mask, -torch.inf)
        return torch.matmul(scores.softmax(3), value).transpose(1, 2)

    shape = (1, len(tile_of), HEADS, head_size)
    inputs = [Random(name).normal(shape).to(device, dtype) for name in "qkv"]
    expected = outcomes(masked, None, [x.float() for x in inputs])
    return largest_error(outcomes(sparse, None, inputs), expected)
