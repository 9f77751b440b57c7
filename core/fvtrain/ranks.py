"""The processes of a job: their devices, their layout and the few things they agree on."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fvtrain.errors import UsageError
from fvtrain.settings import Settings

T = TypeVar("T")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded, sharing its memory."""
    part = tensor.detach()
    return part.to_local() if hasattr(part, "to_local") else part


class Ranks:
    """world = replicate × shard × sequence. Neighbouring ranks share a sample."""

    def __init__(self, settings: Settings, world: int, rank: int) -> None:
        layout = settings.parallel
        self.world, self.rank, self.is_main = world, rank, rank == 0
        self.replicate, self.sequence = layout.replicate, layout.sequence
        self.shard = layout.shard or max(1, world // (self.replicate * self.sequence))
        if self.replicate * self.shard * self.sequence != world:
            raise UsageError(
                f"parallel.replicate × shard × sequence is {self.replicate} × {self.shard} × "
                f"{self.sequence}, which does not fit the world size {world}; "
                "change the layout or the number of ranks (--nproc)"
            )
        self.data_ranks, self.data_rank = world // self.sequence, rank // self.sequence
        self.timeout = timedelta(seconds=layout.timeout)
        self.device = _choose_device(settings.run.device)

    def connect(self) -> None:
        """Join the job. One process forms a group too, when FSDP has to cast or offload."""
        if dist.is_initialized():
            return
        backend = "gloo"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            backend = "cpu:gloo,cuda:nccl"
        store = dist.HashStore() if self.world == 1 else None
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world, timeout=self.timeout
        )

    @cached_property
    def mesh(self) -> DeviceMesh:
        """Where weights live: (replicate, shard × sequence), or one axis with no replicas."""
        self.connect()
        if self.replicate == 1:
            return init_device_mesh(self.device.type, (self.world,), mesh_dim_names=("shard",))
        shape = (self.replicate, self.world // self.replicate)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))

    @cached_property
    def sequence_group(self) -> dist.ProcessGroup | None:
        if self.sequence == 1:
            return None
        group: dist.ProcessGroup = dist.new_subgroups(self.sequence, timeout=self.timeout)[0]
        return group

    @cached_property
    def saving_group(self) -> dist.ProcessGroup | None:
        """A second channel, so that a save in the background cannot cross training's traffic."""
        return dist.new_group(backend="gloo", timeout=self.timeout) if self.world > 1 else None

    def read_sum(self, values: Tensor) -> list[float]:
        """Sum over ranks and bring to the host: the one place where a step waits for the device."""
        if self.world > 1:
            dist.all_reduce(values)
        return values.tolist()

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on every rank. It is also a barrier."""
        values: list[Any] = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=group)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. Every rank gets its result, or its `UsageError`."""
        outcome: Any = None
        try:
            outcome = work() if self.is_main else None
        except UsageError as error:
            outcome = error
        result: T = self.gather(outcome)[0]
        if isinstance(result, UsageError):
            raise result
        return result


def _choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UsageError(
            f"local rank {index} needs a GPU, but {count} are visible; "
            "start fewer ranks or set run.device=cpu"
        )
    return torch.device("cuda", index)
