"""Ulysses sequence parallelism (Jacobs et al., arXiv 2309.14509), at any token count."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Exchange(torch.autograd.Function):
    """All-to-all along the first axis. Its gradient is the exchange in the other direction."""

    @staticmethod
    def forward(
        ctx: Any, sent: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.reverse = (receive, send, group)
        received = sent.new_empty((sum(receive), *sent.shape[1:]))
        dist.all_to_all_single(received, sent.contiguous(), receive, send, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.reverse), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


class TokenSplit:
    """Cuts a sequence into one run of tokens per rank. Runs may differ in length: no padding."""

    def __init__(self, tokens: int, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.ranks, rank = (group.size(), group.rank()) if group else (1, 0)
        self.sizes = [(tokens + self.ranks - 1 - i) // self.ranks for i in range(self.ranks)]
        self.local = slice(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))
        self._local_sizes = [self.sizes[rank]] * self.ranks

    def to_heads(self, x: Tensor) -> Tensor:
        """[B, local tokens, heads, D] to [B, local heads, all tokens, D]."""
        if self.group is None:
            return x.transpose(1, 2)
        sent = x.unflatten(2, (self.ranks, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        return _exchange(sent, self._local_sizes, self.sizes, self.group).permute(1, 2, 0, 3)

    def to_tokens(self, x: Tensor) -> Tensor:
        """[B, local heads, all tokens, D] to [B, local tokens, heads, D]."""
        if self.group is None:
            return x.transpose(1, 2)
        received = _exchange(x.permute(2, 0, 1, 3), self.sizes, self._local_sizes, self.group)
        by_rank: Tensor = received.unflatten(0, (self.ranks, -1))
        return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3)

    def gather(self, x: Tensor) -> Tensor:
        """[B, local tokens, D] to [B, all tokens, D].

        Every rank then computes the whole loss. The gradient sums over ranks, which is what
        FSDP's mean over all ranks needs in order to give one process's result.
        """
        if self.group is None:
            return x
        sent = x.transpose(0, 1).repeat(self.ranks, 1, 1)
        return _exchange(sent, self._local_sizes, self.sizes, self.group).transpose(0, 1)
