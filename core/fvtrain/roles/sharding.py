"""Spares FSDP the traffic that an update does not need."""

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

    def set_resharding(wanted: bool) -> None:
        for unit in units:
            unit.set_reshard_after_forward(wanted, recurse=False)
            unit.set_reshard_after_backward(wanted, recurse=False)

    set_resharding(False)
    try:
        yield
    finally:
        set_resharding(True)
        for unit in units:
            unit.reshard()


def drop_gathered(roles: Iterable[Role]) -> None:
    """Before weights change, or a gathered copy would go on being used."""
    for unit in _units(role for role in roles if role.options.keep_gathered):
        unit.reshard()


@contextmanager
def adding_on_the_host(roles: Iterable[Role], ranks: Ranks) -> Iterator[None]:
    """Around a backward, so that FSDP finds no gradient of an offloaded role to add to.

    It would bring each new one to pageable memory while the GPU waits, at a fortieth of the rate.
    """
    offloaded = [role for role in roles if role.options.offload and ranks.device.type == "cuda"]
    parameters = (each for role in offloaded for each in role.parameters.values())
    sums = {each: each.grad for each in parameters if each.grad is not None}
    for parameter in sums:
        parameter.grad = None
    yield
    for parameter, total in sums.items():
        if parameter.grad is not None:
            local(total).add_(local(parameter.grad))
        parameter.grad = total


def average_over_replicas(roles: Iterable[Role], ranks: Ranks) -> None:
    """For `ranks.reduces_once`, when each replica has added up its own gradients.

    FSDP's `set_requires_all_reduce` adds up flat buffers, which mixes up parameters when two
    backward passes reach different ones.
    """
    bucket: list[Tensor] = []
    for gradient in (each for role in roles for each in role.local_gradients()):
        bucket.append(gradient)
        if sum(each.numel() for each in bucket) >= BUCKET_VALUES:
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
