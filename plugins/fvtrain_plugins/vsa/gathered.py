"""The PyTorch back end: gathers the chosen key tiles for a few query tiles at a time.

Every buffer of a piece fits a CPU's cache, which is what makes it fast and bounds its memory.
Buffers and views are made once: while one thread allocates or slices, all the others wait.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**19  # of gathered keys
GROUP_ELEMENTS = 2**20  # of tiled queries: small heads are taken together
READS_OUTPUT = False  # in the backward


class _Piece:
    """The buffers for `count` query tiles, which each keep `kept` key tiles."""

    def __init__(self, count: int, kept: int, like: Tensor) -> None:
        slots, head_size = like.shape[-2:]
        self.key_tiles, self.value_tiles = like.new_empty((2, count * kept, slots * head_size))
        self.keys = self.key_tiles.view(count, -1, head_size)
        self.values = self.value_tiles.view(count, -1, head_size)
        self.weights = like.new_empty((count, slots, kept * slots))


class _Tiled:
    """Moves the queries' or the keys' rows between raster order and a group's tiles."""

    def __init__(self, shape: torch.Size, tokens: Tensor, sizes: Tensor) -> None:
        _, self.length, self.heads, _ = shape
        self.slots = tokens.flatten().long()
        self.real = torch.arange(tokens.shape[1], device=tokens.device) < sizes[:, None]
        self.padded = tokens.numel() > self.length
        # Each token's slot. Padding sorts behind every token.
        behind = self.slots.masked_fill(~self.real.flatten(), self.length)
        self.places = behind.argsort()[: self.length]

    def move_to(self, sample: Tensor, head: Tensor) -> None:
        device, length, heads = self.slots.device, self.length, self.heads
        first_rows = (sample[:, None] * length * heads + head).view(-1, 1)
        numbers = torch.arange(len(first_rows), device=device)[:, None]
        self.sources = (first_rows + self.slots * heads).flatten()
        self.targets = (first_rows + torch.arange(length, device=device) * heads).flatten()
        self.group_places = (numbers * len(self.slots) + self.places).flatten()

    # These two move whole rows of a matrix, the one case in which indexing is a plain copy.

    def load(self, x: Tensor, tiled: Tensor) -> None:
        rows, into = x.flatten(0, 2), tiled.flatten(0, 1)
        if x.dtype == tiled.dtype:
            torch.index_select(rows, 0, self.sources, out=into)
        else:
            into.copy_(rows.index_select(0, self.sources))

    def store(self, tiled: Tensor, x: Tensor) -> None:
        rows, targets = tiled.flatten(0, 1), self.sources
        if self.padded:
            rows, targets = rows.index_select(0, self.group_places), self.targets
        x.flatten(0, 2).index_copy_(0, targets, rows.to(x.dtype))


class _Walk:
    """Goes through groups of (sample, head) pairs, and through each group's pieces.

    A group's tiles are stacked as [pairs × tiles, slots, D], in buffers that all groups share.
    """

    def __init__(
        self, query: Tensor, key: Tensor, chosen: Tensor, tokens: Tensor, sizes: Tensor
    ) -> None:
        self.shape, self.chosen = query.shape, chosen
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        self.queries = self.keys = _Tiled(key.shape, tokens, sizes)
        if (tiles := chosen.shape[2]) < len(tokens):
            self.queries = _Tiled(query.shape, tokens[:tiles], sizes[:tiles])
        self._pieces: dict[int, _Piece] = {}

    def groups(self, query_buffers: int, key_buffers: int) -> Iterator[list[Tensor]]:
        """Move to each group in turn, and yield buffers for its tiled queries and keys."""
        batch, _, heads, head_size = self.shape
        device, (key_tiles, slots) = self.chosen.device, self.keys.real.shape
        pairs = max(1, GROUP_ELEMENTS // (key_tiles * slots * head_size))
        samples, group_heads = min(batch, max(1, pairs // heads)), min(pairs, heads)
        buffers = [
            torch.empty(
                samples * group_heads, tiles, slots, head_size, dtype=self.dtype, device=device
            )
            for tiles in [self.chosen.shape[2]] * query_buffers + [key_tiles] * key_buffers
        ]
        for sample in torch.arange(batch, device=device).split(samples):
            for head in torch.arange(heads, device=device).split(group_heads):
                for side in {self.queries, self.keys}:
                    side.move_to(sample, head)
                chosen = self.chosen[sample[:, None], head].flatten(0, 1)
                numbers = torch.arange(len(chosen), device=device)[:, None, None]
                self.wanted = (chosen + numbers * key_tiles).flatten(0, 1)
                yield [buffer[: len(chosen)].flatten(0, 1) for buffer in buffers]

    def pieces(
        self, key: Tensor, value: Tensor, query: Tensor, *more: Tensor
    ) -> Iterator[tuple[_Piece, Tensor, list[Tensor]]]:
        """Yield each piece with its weights computed, its key tiles' numbers, and its queries."""
        kept = self.wanted.shape[1]
        step = max(torch.get_num_threads(), PIECE_ELEMENTS // (kept * key[0].numel()))
        key, value = key.flatten(1), value.flatten(1)
        bias = self.keys.real.to(self.dtype).log()  # 0 for a token, and −∞ for padding
        parts = (x.split(step) for x in (query, *more))
        for wanted, *tiles in zip(self.wanted.flatten().split(step * kept), *parts, strict=True):
            count = tiles[0].shape[0]
            if count not in self._pieces:
                self._pieces[count] = _Piece(count, kept, query)
            piece = self._pieces[count]
            torch.index_select(key, 0, wanted, out=piece.key_tiles)
            logits = torch.bmm(tiles[0], piece.keys.mT, out=piece.weights)
            if self.keys.padded:
                logits += bias[wanted % len(bias)].view(count, 1, -1)
            torch.softmax(logits, 2, out=piece.weights)
            torch.index_select(value, 0, wanted, out=piece.value_tiles)
            yield piece, wanted, tiles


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
    walk = _Walk(query, key, chosen, tokens, sizes)
    for q, k, v in walk.groups(1, 2):
        walk.queries.load(query, q)
        walk.keys.load(key, k)
        walk.keys.load(value, v)
        q *= query.shape[3] ** -0.5
        for piece, _, (piece_q,) in walk.pieces(k, v, q):
            torch.bmm(piece.weights, piece.values, out=piece_q)
        walk.queries.store(q, output)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    tokens: Tensor,
    sizes: Tensor,
    output: None,
    log_sums: Tensor,
    gradient: Tensor,
    d_query: Tensor,
    d_key: Tensor,
    d_value: Tensor,
) -> None:
    scale = query.shape[3] ** -0.5
    walk = _Walk(query, key, chosen, tokens, sizes)
    queries, keys = walk.queries, walk.keys
    for q, g, k, v, dk, dv in walk.groups(2, 4):
        queries.load(query, q)
        queries.load(gradient, g)
        keys.load(key, k)
        keys.load(value, v)
        q *= scale
        if queries.padded:
            g.unflatten(0, (-1, len(queries.real))).mul_(queries.real[:, :, None])
        key_sums, value_sums = dk.zero_().flatten(1), dv.zero_().flatten(1)
        for piece, wanted, (piece_q, piece_g) in walk.pieces(k, v, q, g):
            d_weights = torch.bmm(piece_g, piece.values.mT)
            # From here on, buffers that are done with take the results.
            torch.bmm(piece.weights.mT, piece_g, out=piece.values)
            value_sums.index_add_(0, wanted, piece.value_tiles)
            d_logits = torch._softmax_backward_data(
                d_weights, piece.weights, 2, walk.dtype, grad_input=d_weights
            )
            torch.bmm(d_logits, piece.keys, out=piece_g)
            torch.bmm(d_logits.mT, piece_q, out=piece.keys)
            key_sums.index_add_(0, wanted, piece.key_tiles)
        queries.store(g.mul_(scale), d_query)
        keys.store(dk, d_key)
        keys.store(dv, d_value)
