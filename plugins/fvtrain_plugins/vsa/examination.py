"""For `fvtrain doctor`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.doctor.machine import Finding, Machine, compared
from fvtrain_plugins.operators.checking import TOLERANCE, largest_error, outcomes
from fvtrain_plugins.vsa.op import block_sparse_attention
from fvtrain_plugins.vsa.tiles import Tiling

GRID, TILE, HEADS, HEAD_SIZE, KEPT = (5, 6, 7), (4, 4, 4), 2, 128, 3


def sparse_attention(machine: Machine) -> Iterator[Finding]:
    """Against dense attention under a mask, with partial tiles on every axis."""
    device, backend = machine.device, "triton" if machine.has_gpu else "torch"
    tiling = Tiling(GRID, TILE, device)
    tiles, tile_of = tiling.count, tiling.tile_of_token
    chosen = Random("tiles").normal((1, HEADS, tiles, tiles)).argsort(3)[..., :KEPT].to(device)
    sees = torch.zeros(1, HEADS, tiles, tiles, dtype=torch.bool, device=device)
    mask = sees.scatter_(3, chosen, True)[:, :, tile_of][:, :, :, tile_of]

    def sparse(_: object, *inputs: Tensor) -> Tensor:
        places = (chosen.int(), tiling.tokens, tiling.sizes)
        output: Tensor = block_sparse_attention(*inputs, *places, backend)[0]
        return output

    def masked(_: object, *inputs: Tensor) -> Tensor:
        query, key, value = (each.transpose(1, 2) for each in inputs)
        scores = (query @ key.mT * HEAD_SIZE**-0.5).masked_fill(~mask, -torch.inf)
        return torch.matmul(scores.softmax(3), value).transpose(1, 2)

    shape = (1, len(tile_of), HEADS, HEAD_SIZE)
    inputs = [Random(name).normal(shape).to(device, machine.dtype) for name in "qkv"]
    expected = outcomes(masked, None, [each.float() for each in inputs])
    error = largest_error(outcomes(sparse, None, inputs), expected)
    remedy = "--set plugins.vsa.backend=torch"
    yield compared(f"{backend} sparse attention", error, TOLERANCE[machine.dtype], remedy)
