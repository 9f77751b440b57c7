"""Pinned host memory, and copies to and from it that run beside the device's work."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

# PyTorch rounds each pinned allocation up to a power of two, which would waste up to half of it.
SLAB_BYTES, PIECE_BYTES = 2**30, 2**24
ALIGNMENT = 256


def pinned(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can read and write while the host goes on."""
    return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")


def pinned_like(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Empty host tensors of these shapes and types, packed into slabs of a power of two."""
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    left, packed = sum(sizes), {}
    free: list[Tensor] = []  # the unused end of each slab
    # Largest first, so that the small ones fill the gaps.
    for number in sorted(range(len(tensors)), key=sizes.__getitem__, reverse=True):
        tensor, size = tensors[number], sizes[number]
        slab = next((slab for slab, end in enumerate(free) if len(end) >= size), len(free))
        if slab == len(free):
            within_left, holding_this = 2 ** (left.bit_length() - 1), 2 ** (size - 1).bit_length()
            free.append(
                pinned(max(min(within_left, SLAB_BYTES), holding_this), torch.uint8, device)
            )
        packed[number] = free[slab][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[slab], left = free[slab][size:], left - size
    return [packed[number] for number in range(len(tensors))]


class Transfer:
    """Starts copies on a stream of their own. It keeps their memory from reuse until `finish`."""

    def __init__(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device
    ) -> None:
        self._held: list[tuple[Tensor, Tensor]] = []
        self._device, self._backend = device, torch.get_device_module(device)
        pairs = list(zip(targets, sources, strict=True))
        stream = _copy_stream(device, is_upload=targets[0].device == device)
        # Work that is already queued may write the sources, or use the targets' memory.
        stream.wait_stream(self._backend.current_stream(device))
        with self._backend.stream(stream), torch.no_grad():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._done, self._held = stream.record_event(), pairs

    def finish(self) -> None:
        """Make the device's later work wait for the copies. The host does not wait."""
        if self._held:
            self._backend.current_stream(self._device).wait_event(self._done)
            self._held = []

    __del__ = finish


@cache
def _copy_stream(device: torch.device, is_upload: bool) -> Any:
    """One for each direction, as the bus carries both at once."""
    return torch.get_device_module(device).Stream()


class HostCopy:
    """Device tensors that wait in host memory. They come back with the same strides."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._device = device = tensors[0].device
        self._layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        self._on_device = [tensor.detach() for tensor in tensors]
        sources = _pieces(self._on_device)
        self._on_host = [pinned(len(piece), piece.dtype, device) for piece in sources]
        self._transfer = Transfer(self._on_host, sources, device)

    def free_device(self) -> None:
        self._transfer.finish()
        self._on_device = []

    def prefetch(self) -> None:
        if not self._on_device:
            self._on_device = [
                torch.empty_strided(shape, stride, dtype=dtype, device=self._device)
                for shape, stride, dtype in self._layouts
            ]
            self._transfer = Transfer(_pieces(self._on_device), self._on_host, self._device)

    def take(self) -> list[Tensor]:
        self.prefetch()
        tensors = self._on_device
        self.free_device()
        return tensors


def _pieces(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut the memory that each tensor spans into flat pieces."""
    pieces: list[Tensor] = []
    for tensor in tensors:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * step for size, step in steps)
        pieces += tensor.as_strided((span,), (1,)).split(PIECE_BYTES // tensor.itemsize)
    return pieces
