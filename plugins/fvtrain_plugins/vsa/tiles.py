"""Cuts a grid of tokens into tiles. Tensors stay in raster order, as [B, tokens, heads, D]."""

import math
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

Grid = tuple[int, int, int]


class Tiling:
    """Tiles, and the tokens within each, run in frame, row, column order.

    With `repeats`, that many such grids follow each other, and no tile reaches into the next.
    """

    def __init__(self, grid: Grid, tile: Grid, device: torch.device, repeats: int = 1) -> None:
        counts = [math.ceil(size / side) for size, side in zip(grid, tile, strict=True)]
        tokens = math.prod(grid)
        padded = torch.full([n * side for n, side in zip(counts, tile, strict=True)], tokens)
        padded[: grid[0], : grid[1], : grid[2]] = torch.arange(tokens).view(grid)
        sides = dict(zip("abc", tile, strict=True))
        slots = rearrange(padded, "(t a) (h b) (w c) -> (t h w) (a b c)", **sides).sort().values
        shifted = slots + tokens * torch.arange(repeats)[:, None, None]
        slots = torch.where(slots < tokens, shifted, tokens * repeats).flatten(0, 1)
        tokens *= repeats
        self.count = len(slots)
        order = slots.flatten().argsort()
        upload = partial(Tensor.to, device=device, non_blocking=True)
        # [tiles, slots]: each slot's token. Real ones come first; padding points at token 0.
        self.tokens = upload((slots % tokens).int())
        self.sizes = upload((slots < tokens).sum(1).int())
        self.tile_of_token = upload(order[:tokens] // slots.shape[1])
        self._padding = upload(order[tokens:])

    def sums(self, x: Tensor) -> Tensor:
        """Sum each tile's tokens into [B, tiles, heads, D], in fp32 at least."""
        tiled = _take(x, self.tokens.flatten()).index_fill_(1, self._padding, 0)
        exact = torch.promote_types(x.dtype, torch.float32)
        by_tile: Tensor = tiled.unflatten(1, (self.count, -1))
        return by_tile.sum(2, dtype=exact)

    def spread(self, x: Tensor) -> Tensor:
        """Give each token its tile's value. This and `sums` are each other's gradient."""
        return _take(x, self.tile_of_token)


def _take(x: Tensor, places: Tensor) -> Tensor:
    """`x[:, places]`. A CPU uses all its threads only when it gathers along the first axis."""
    firsts = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    taken = x.new_empty((len(x), len(places), *x.shape[2:]))
    rows = x.contiguous().flatten(0, 1)
    torch.index_select(rows, 0, (firsts + places).flatten(), out=taken.flatten(0, 1))
    return taken
