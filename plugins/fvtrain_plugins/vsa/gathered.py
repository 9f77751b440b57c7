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


class _Walk:
    """Goes through groups of (sample, head) pairs, and through each group's pieces.

    A group's tiles are stacked as [pairs × tiles, slots, D], in buffers that all groups share.
    """

    def __init__(self, query: Tensor, chosen: Tensor, tokens: Tensor, sizes: Tensor) -> None:
        self.shape, self.chosen, self.slots = query.shape, chosen, tokens.flatten().long()
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        self.real = torch.arange(tokens.shape[1], device=tokens.device) < sizes[:, None]
        length = query.shape[1]
        self.padded = tokens.numel() > length
        # Each token's slot. Padding sorts behind every token.
        self.places = self.slots.masked_fill(~self.real.flatten(), length).argsort()[:length]
        self._pieces: dict[int, _Piece] = {}

    def groups(self, count: int) -> Iterator[list[Tensor]]:
        """Move to each group in turn, and yield `count` buffers for its tiled tensors."""
        batch, length, heads, head_size = self.shape
        device, tiles = self.slots.device, len(self.real)
        pairs = max(1, GROUP_ELEMENTS // (len(self.slots) * head_size))
        samples, own_heads = min(batch, max(1, pairs // heads)), min(pairs, heads)
        shape = (samples * own_heads * tiles, self.real.shape[1], head_size)
        buffers = [torch.empty(shape, dtype=self.dtype, device=device) for _ in range(count)]
        for sample in torch.arange(batch, device=device).split(samples):
            for head in torch.arange(heads, device=device).split(own_heads):
                first_rows = (sample[:, None] * length * heads + head).view(-1, 1)
                numbers = torch.arange(len(first_rows), device=device)[:, None]
                self.sources = (first_rows + self.slots * heads).flatten()
                self.targets = (first_rows + torch.arange(length, device=device) * heads).flatten()
                self.own_places = (numbers * len(self.slots) + self.places).flatten()
                chosen = self.chosen[sample[:, None], head].flatten(0, 1)
                self.wanted = (chosen + numbers[:, None] * tiles).flatten(0, 1)
                yield [buffer[: len(self.wanted)] for buffer in buffers]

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
            rows, targets = rows.index_select(0, self.own_places), self.targets
        x.flatten(0, 2).index_copy_(0, targets, rows.to(x.dtype))

    def pieces(
        self, key: Tensor, value: Tensor, query: Tensor, *more: Tensor
    ) -> Iterator[tuple[_Piece, Tensor, list[Tensor]]]:
        """Each piece with its weights worked out, its key tiles' numbers, and its query tiles."""
        kept = self.wanted.shape[1]
        step = max(torch.get_num_threads(), PIECE_ELEMENTS // (kept * key[0].numel()))
        key, value = key.flatten(1), value.flatten(1)
        bias = self.real.to(self.dtype).log()  # 0 for a token, and −∞ for padding
        parts = (x.split(step) for x in (query, *more))
        for wanted, *own in zip(self.wanted.flatten().split(step * kept), *parts, strict=True):
            count = own[0].shape[0]
            if count not in self._pieces:
                self._pieces[count] = _Piece(count, kept, query)
            piece = self._pieces[count]
            torch.index_select(key, 0, wanted, out=piece.key_tiles)
            logits = torch.bmm(own[0], piece.keys.mT, out=piece.weights)
            if self.padded:
                logits += bias[wanted % len(bias)].view(count, 1, -1)
            torch.softmax(logits, 2, out=piece.weights)
            torch.index_select(value, 0, wanted, out=piece.value_tiles)
            yield piece, wanted, own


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
    walk = _Walk(query, chosen, tokens, sizes)
    for q, k, v in walk.groups(3):
        for x, tiled in ((query, q), (key, k), (value, v)):
            walk.load(x, tiled)
        q *= query.shape[3] ** -0.5
        for piece, _, (own_q,) in walk.pieces(k, v, q):
            torch.bmm(piece.weights, piece.values, out=own_q)
        walk.store(q, output)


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
    of_query: Tensor,
    of_key: Tensor,
    of_value: Tensor,
) -> None:
    scale = query.shape[3] ** -0.5
    walk = _Walk(query, chosen, tokens, sizes)
    for q, k, v, g, dk, dv in walk.groups(6):
        for x, tiled in ((query, q), (key, k), (value, v), (gradient, g)):
            walk.load(x, tiled)
        q *= scale
        if walk.padded:
            g.unflatten(0, (-1, len(walk.real))).mul_(walk.real[:, :, None])
        key_sums, value_sums = dk.zero_().flatten(1), dv.zero_().flatten(1)
        for piece, wanted, (own_q, own_g) in walk.pieces(k, v, q, g):
            of_weights = torch.bmm(own_g, piece.values.mT)
            # From here on, buffers that are done with take the results.
            torch.bmm(piece.weights.mT, own_g, out=piece.values)
            value_sums.index_add_(0, wanted, piece.value_tiles)
            of_logits = torch._softmax_backward_data(
                of_weights, piece.weights, 2, walk.dtype, grad_input=of_weights
            )
            torch.bmm(of_logits, piece.keys, out=own_g)
            torch.bmm(of_logits.mT, own_q, out=piece.keys)
            key_sums.index_add_(0, wanted, piece.key_tiles)
        walk.store(g.mul_(scale), of_query)
        walk.store(dk, of_key)
        walk.store(dv, of_value)
