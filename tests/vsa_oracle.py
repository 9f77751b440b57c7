"""VSA as masked dense attention in fp64, written from its definition, and the cases to check."""

import itertools
import math
from functools import partial

import torch

from fvtrain_plugins.vsa.attention import SparseAttention
from fvtrain_plugins.vsa.tiles import Tiling

# name: grid, sparsity, and the size of queries and keys
CASES = {
    "whole tiles": ((4, 8, 8), 0.5, 1),
    "partial tiles on every axis": ((5, 6, 7), 0.7, 1),
    "a grid smaller than a tile": ((1, 3, 9), 0.5, 1),
    "k = 1": ((5, 4, 9), 0.99, 1),
    "k = N": ((5, 4, 6), 0.0, 1),
    "key tiles that no query picks": ((5, 4, 9), 0.7, 1),
    "large activations": ((5, 4, 6), 0.5, 12),
    "a chunk with its history": ((3, 5, 6), 0.6, 1),
}
CHUNKS_SEEN = {"a chunk with its history": 3}


def tile_numbers(grid, tile):
    cells = [
        tuple(place // side for place, side in zip(position, tile, strict=True))
        for position in itertools.product(*map(range, grid))
    ]
    order = sorted(set(cells))
    return torch.tensor([order.index(cell) for cell in cells])


def oracle(q, k, v, gate, grid, tile, sparsity):
    """The output, and which key tiles each query tile keeps. Keys may be those of several grids."""
    numbers = tile_numbers(grid, tile)
    of_keys = torch.cat(
        [numbers + n * (numbers.max() + 1) for n in range(k.shape[2] // q.shape[2])]
    )
    members = [torch.nn.functional.one_hot(each).T.to(q.dtype) for each in (numbers, of_keys)]
    mean, key_mean = (member / member.sum(1, keepdim=True) for member in members)
    scores = (mean @ q) @ (key_mean @ k).mT / math.sqrt(q.shape[3])
    coarse = (scores.softmax(3) @ (key_mean @ v))[:, :, numbers]
    kept = max(1, math.ceil((1 - sparsity) * len(key_mean)))
    keeps = scores >= scores.topk(kept).values[..., -1:]
    logits = q @ k.mT / math.sqrt(q.shape[3])
    logits = logits.masked_fill(~keeps[:, :, numbers][..., of_keys], -math.inf)
    return logits.softmax(3) @ v + gate * coarse, keeps


def errors(case, backend, dtype, head_size, device="cpu", batch=2, heads=2):
    """The relative errors of the output and of the four gradients."""
    grid, sparsity, size = CASES[case]
    torch.manual_seed(0)
    q, k, v, gate, gradient = torch.randn(5, batch, heads, math.prod(grid), head_size)
    if case in CHUNKS_SEEN:
        k, v = torch.randn(2, batch, heads, CHUNKS_SEEN[case] * math.prod(grid), head_size)
    if case == "key tiles that no query picks":
        q, k = q + 1, k - (tile_numbers(grid, (4, 4, 4)) % 2)[:, None] / 4
    given = [x.to(device, dtype).requires_grad_() for x in (q * size, k * size, v, gate)]
    exact = [x.detach().cpu().double().requires_grad_() for x in given]
    gradient = gradient.to(dtype)

    expected, keeps = oracle(*exact, grid, (4, 4, 4), sparsity)
    if case == "key tiles that no query picks":
        assert not keeps[..., 1::2].any()
    repeated = partial(Tiling, grid, (4, 4, 4), device)
    output = SparseAttention(repeated(), sparsity, backend, repeated)(*given)
    results = [output, *torch.autograd.grad(output, given, gradient.to(device))]
    wanted = [expected, *torch.autograd.grad(expected, exact, gradient.double())]
    return [
        ((got.cpu().double() - right).norm() / right.norm()).item()
        for got, right in zip(results, wanted, strict=True)
    ]
