"""Swaps other values into a role's parameters for a while, such as those of its EMA."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from fvtrain.parallel.ranks import local
from fvtrain.roles import sharding
from fvtrain.roles.role import Role


@contextmanager
def swapped_weights(
    role: Role,
    weights: Mapping[str, Tensor],
    all_roles: Collection[Role],
    device: torch.device,
    after_swap: Callable[[], object],
) -> Iterator[None]:
    """Exchange the values of `weights` and of the role's parameters, on entry and on exit."""

    def swap() -> None:
        sharding.drop_gathered(all_roles)
        if role.options.offload and device.type == "cuda":
            torch.cuda.synchronize()  # copies to the GPU may still be reading the host's values
        for name, tensor in weights.items():
            parameter, replacement = local(role.parameters[name]), local(tensor)
            previous = parameter.clone()
            parameter.copy_(replacement)
            replacement.copy_(previous)
        after_swap()

    # Every value is put back, so a graph that was built earlier stays valid. The backward still
    # refuses a graph that was built on the swapped values.
    modules = [other.module for other in all_roles if other.is_loaded]
    parameters = tuple(parameter for module in modules for parameter in module.parameters())
    with _unsafe_preserve_version_counter(parameters):
        swap()
        try:
            yield
        finally:
            swap()
