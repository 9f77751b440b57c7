"""Spares FSDP the traffic that an update does not need."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fvtrain.ranks import Ranks, local
from fvtrain.roles import Role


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
def reducing_once(roles: Iterable[Role], ranks: Ranks) -> Iterator[None]:
    """Each replica adds up its own gradients in here, and they are averaged at the end.

    FSDP's `set_requires_all_reduce` adds up flat buffers, which mixes up parameters when two
    backward passes reach different ones. So FSDP is told here that there are no replicas.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo

    states = (unit._get_fsdp_state() for unit in _units(roles))
    groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
    usual = [(group.mesh_info, group.post_forward_mesh_info) for group in groups]
    one_replica = FSDPMeshInfo(ranks.mesh, shard_mesh_dim=1)
    for group in groups:
        group.mesh_info = one_replica
        group.post_forward_mesh_info = group.post_forward_mesh_info and one_replica
    try:
        yield
    finally:
        for group, meshes in zip(groups, usual, strict=True):
            group.mesh_info, group.post_forward_mesh_info = meshes
    for group in groups:
        found = (each.sharded_param.grad for each in group.fsdp_params)
        if gradients := [local(gradient) for gradient in found if gradient is not None]:
            _average_over_replicas(gradients, ranks)


def _average_over_replicas(gradients: list[Tensor], ranks: Ranks) -> None:
    flat = torch.cat([gradient.flatten() for gradient in gradients]).to(ranks.device)
    dist.all_reduce(flat, group=ranks.mesh.get_group("replicate"))
    parts = flat.div_(ranks.replicate).split([gradient.numel() for gradient in gradients])
    for gradient, part in zip(gradients, parts, strict=True):
        gradient.copy_(part.view_as(gradient))
