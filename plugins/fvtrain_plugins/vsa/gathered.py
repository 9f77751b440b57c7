"""The PyTorch back end: gathers the chosen key tiles for a few query tiles at a time.

Every buffer of a piece fits a CPU's cache, which is what makes it fast and bounds its memory.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**18  # of gathered keys
GROUP_ELEMENTS = 2**20  # of tiled queries: small heads are taken together


class _Group:
    """Some (sample, head) pairs, with all their tiles stacked as [pairs × tiles, slots, D]."""

    def __init__(
        self, at: tuple[slice, slice], length: int, chosen: Tensor, tokens: Tensor, sizes: Tensor
    ) -> None:
        self.at, self.slots = at, tokens.flatten().long()
        self.real = torch.arange(tokens.shape[1], device=tokens.device) < sizes[:, None]
        # Each token's slot. Padding sorts behind every token.
        self.places = self.slots.masked_fill(~self.real.flatten(), length).argsort()[:length]
        own = chosen[at].flatten(0, 1).long()
        self.pairs, self.tiles = own.shape[:2]
        first = torch.arange(self.pairs, device=own.device)[:, None, None] * self.tiles
        self.chosen = (own + first).flatten(0, 1)

    # Both gather whole rows of a matrix, the one case in which index_select is a plain copy.

    def tiled(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        batch, length, heads, head_size = x.shape
        samples, own_heads = (
            torch.arange(n, device=x.device)[at]
            for n, at in zip((batch, heads), self.at, strict=True)
        )
        rows = (samples[:, None, None] * length + self.slots) * heads + own_heads[:, None]
        gathered = x.view(-1, head_size).index_select(0, rows.flatten())
        return gathered.to(dtype).view(len(self.chosen), -1, head_size)

    def store(self, tiled: Tensor, into: Tensor) -> None:
        own = into[self.at[0], :, self.at[1]].transpose(1, 2)
        rows = torch.arange(self.pairs, device=into.device)[:, None] * len(self.slots) + self.places
        own.copy_(tiled.flatten(0, 1).index_select(0, rows.flatten()).view(own.shape))

    def pieces(
        self, query: Tensor, key: Tensor, value: Tensor, padded: bool
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Runs of query tiles, each with its logits and its gathered keys and values."""
        kept = self.chosen.shape[1]
        step = min(len(query), max(2, PIECE_ELEMENTS // (kept * key[0].numel())))
        keys, values = key.new_empty((2, step * kept, *key.shape[1:]))
        logits = key.new_empty((step, key.shape[1], kept * key.shape[1]))
        bias = self.real.to(key.dtype).log().repeat(self.pairs, 1)
        for first in range(0, len(query), step):
            rows = slice(first, first + step)
            wanted, count = self.chosen[rows].flatten(), len(query[rows])
            own_keys, own_values = (
                torch.index_select(x, 0, wanted, out=out[: len(wanted)]).view(count, -1, x.shape[2])
                for x, out in ((key, keys), (value, values))
            )
            own_logits = torch.bmm(query[rows], own_keys.mT, out=logits[:count])
            if padded:
                own_logits += bias[wanted].view(count, 1, -1)
            yield rows, own_logits, own_keys, own_values


def _groups(query: Tensor, chosen: Tensor, tokens: Tensor, sizes: Tensor) -> Iterator[_Group]:
    batch, length, heads, head_size = query.shape
    pairs = max(1, GROUP_ELEMENTS // (tokens.numel() * head_size))
    samples, own_heads = max(1, pairs // heads), min(pairs, heads)
    for sample in range(0, batch, samples):
        for head in range(0, heads, own_heads):
            at = slice(sample, sample + samples), slice(head, head + own_heads)
            yield _Group(at, length, chosen, tokens, sizes)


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
    log_sums.zero_()  # a row's logits are all at hand, so the backward takes their softmax anew
    for group in _groups(query, chosen, tokens, sizes):
        q, k, v = (group.tiled(x, log_sums.dtype) for x in (query, key, value))
        q *= query.shape[3] ** -0.5
        for rows, logits, _, values in group.pieces(q, k, v, tokens.numel() > query.shape[1]):
            torch.bmm(torch.softmax(logits, 2, out=logits), values, out=q[rows])
        group.store(q, output)
        del q, k, v  # or they would outlive the next group's allocation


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
    of_query: Tensor,
    of_key: Tensor,
    of_value: Tensor,
) -> None:
    scale = query.shape[3] ** -0.5
    for group in _groups(query, chosen, tokens, sizes):
        q, k, v, g = (group.tiled(x, log_sums.dtype) for x in (query, key, value, gradient))
        q *= scale
        g *= group.real.repeat(group.pairs, 1)[:, :, None]
        dk, dv = torch.zeros_like(k), torch.zeros_like(v)
        for rows, logits, keys, values in group.pieces(q, k, v, tokens.numel() > query.shape[1]):
            wanted = group.chosen[rows].flatten()
            weights = torch.softmax(logits, 2, out=logits)
            of_logits = torch._softmax_backward_data(g[rows] @ values.mT, weights, 2, q.dtype)
            # From here on, buffers that are done with take the results.
            _add_tiles(dv, wanted, torch.bmm(weights.mT, g[rows], out=values))
            torch.bmm(of_logits, keys, out=g[rows])
            _add_tiles(dk, wanted, torch.bmm(of_logits.mT, q[rows], out=keys))
        del q, k, v
        group.store(g.mul_(scale), of_query)
        group.store(dk, of_key)
        group.store(dv, of_value)
        del g, dk, dv


def _add_tiles(total: Tensor, tiles: Tensor, parts: Tensor) -> None:
    total.flatten(1).index_add_(0, tiles, parts.view(len(tiles), -1))
