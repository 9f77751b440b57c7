"""Avoids FSDP communication that an update does not need."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fvtrain.parallel.ranks import Ranks, local
from fvtrain.roles.role import Role

BUCKET_VALUES = 2**24  # in one reduction, which needs a copy of them


def _units(roles: Iterable[Role]) -> list[Any]:
    """Each sharded submodule once, although roles may share a model."""
    return list(dict.fromkeys(unit for role in roles for unit in role.sharded_units))


@contextmanager
def staying_gathered(roles: Iterable[Role]) -> Iterator[None]:
    """Roles with `keep_gathered` gather each weight once. Their weights must not change in here."""
    units = _units(role for role in roles if role.options.keep_gathered)

    def set_resharding(enabled: bool) -> None:
        for unit in units:
            unit.set_reshard_after_forward(enabled, recurse=False)
            unit.set_reshard_after_backward(enabled, recurse=False)

    set_resharding(False)
    try:
        yield
    finally:
        set_resharding(True)
        for unit in units:
            unit.reshard()


def drop_gathered(roles: Iterable[Role]) -> None:
    """Reshard before weights change, or a stale gathered copy would be used."""
    for unit in _units(role for role in roles if role.options.keep_gathered):
        unit.reshard()


@contextmanager
def accumulating_on_host(roles: Iterable[Role], ranks: Ranks) -> Iterator[None]:
    """Hide offloaded roles' gradients from FSDP during a backward, and add them up afterwards.

    To accumulate, FSDP would copy to pageable memory while the GPU waits, 40 times more slowly.
    """
    offloaded = [role for role in roles if role.options.offload and ranks.device.type == "cuda"]
    parameters = (weight for role in offloaded for weight in role.parameters.values())
    sums = {weight: weight.grad for weight in parameters if weight.grad is not None}
    for parameter in sums:
        parameter.grad = None
    yield
    for parameter, total in sums.items():
        if parameter.grad is not None:
            local(total).add_(local(parameter.grad))
        parameter.grad = total


def average_over_replicas(roles: Iterable[Role], ranks: Ranks) -> None:
    """Average the gradients that the replicas have accumulated, for `ranks.reduces_once`.

    FSDP's `set_requires_all_reduce` adds up flat buffers, which mixes up parameters when two
    backward passes reach different ones.
    """
    bucket: list[Tensor] = []
    for gradient in (grad for role in roles for grad in role.local_gradients()):
        bucket.append(gradient)
        if sum(grad.numel() for grad in bucket) >= BUCKET_VALUES:
            _average(bucket, ranks)
            bucket = []
    if bucket:
        _average(bucket, ranks)


def _average(gradients: list[Tensor], ranks: Ranks) -> None:
    flat = torch.cat([gradient.flatten() for gradient in gradients]).to(ranks.device)
    dist.all_reduce(flat, group=ranks.mesh.get_group("replicate"))
    parts = flat.div_(ranks.replicate).split([gradient.numel() for gradient in gradients])
    for gradient, part in zip(gradients, parts, strict=True):
        gradient.copy_(part.view_as(gradient))
