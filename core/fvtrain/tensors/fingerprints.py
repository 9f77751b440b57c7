"""Tells one set of weights from another, whatever their file, their type and the layout.

Every value counts, as bf16 rounds it. The fingerprint is a weighted sum of those bits, so each
rank adds up its own rows, on its own device, and no rank reads a whole model.
"""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fvtrain.parallel.ranks import Ranks, first_row, local
from fvtrain.tensors.mapped_files import read_rows

PRIME = 2**31 - 1
PIECE_VALUES = 2**20  # few enough for a CPU's cache


def fingerprint(tensors: Mapping[str, Tensor], ranks: Ranks) -> str:
    """A short digest of whole or sharded tensors. Call it on all ranks."""
    names = sorted(tensors)
    local_sums = [_local_sum(tensors[name], ranks) for name in names]
    if ranks.world > 1:
        ranks.connect()
    parts = ranks.gather(torch.stack(local_sums).tolist() if local_sums else [])
    digest = hashlib.sha256()
    for name, *sums in zip(names, *parts, strict=True):
        digest.update(repr((name, tuple(tensors[name].shape), sum(sums) % PRIME)).encode())
    return digest.hexdigest()[:16]


def _local_rows(tensor: Tensor, ranks: Ranks) -> tuple[Tensor, int]:
    """The rows that this rank adds up, and where they begin in the whole tensor."""
    if hasattr(tensor, "device_mesh"):
        is_replica = ranks.rank >= ranks.world // ranks.replicate
        if is_replica:
            return torch.empty(0), 0
        return local(tensor), first_row(tensor)
    if tensor.ndim == 0:
        tensor = tensor.reshape(1)
    share = math.ceil(len(tensor) / ranks.world)
    start = ranks.rank * share
    if start >= len(tensor) or tensor.numel() == 0:
        return torch.empty(0), 0
    return read_rows(tensor, slice(start, start + share)), start


def _local_sum(tensor: Tensor, ranks: Ranks) -> Tensor:
    rows, start = _local_rows(tensor, ranks)
    if rows.numel() == 0:
        return torch.zeros((), dtype=torch.int64, device=ranks.device)
    values = rows.detach().to(ranks.device).reshape(len(rows), -1)
    # 16 bits times 16 bits: float64 adds up two million of them exactly.
    by_column = (_multipliers(0, values.shape[1], ranks.device) % 2**16 | 1).double()
    row_sums = [
        piece.bfloat16().contiguous().view(torch.int16).double() @ by_column
        for piece in values.split(max(1, PIECE_VALUES // values.shape[1]))
    ]
    by_row = _multipliers(start, len(rows), ranks.device)
    return (torch.cat(row_sums).long() % PRIME * by_row % PRIME).sum()


def _multipliers(first: int, count: int, device: torch.device) -> Tensor:
    """Scrambled numbers below `PRIME`, one for each index from `first`."""
    scrambled = torch.arange(first + 1, first + count + 1, device=device) * 1_103_515_245 % PRIME
    return scrambled * scrambled % PRIME * scrambled % PRIME
