"""Keeps tensors in a temporary file, so that memory does not grow with their number."""

import errno
import mmap
import os
import tempfile
from collections.abc import Hashable
from contextlib import suppress

import torch
from torch import Tensor


class Spill:
    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it goes when this object does
        except FileNotFoundError as error:  # how `tempfile` says that every folder is full
            name = "a temporary file (TMPDIR names another folder)"
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), name) from error
        self._index: dict[Hashable, tuple[int, torch.Size, torch.dtype]] = {}

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        self._index[key] = self._file.seek(0, 2), tensor.shape, tensor.dtype
        try:
            self._file.write(_bytes_of(tensor.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            with suppress(OSError):
                self._file.close()
            error.filename = f"a temporary file in {tempfile.gettempdir()} (TMPDIR names another)"
            raise

    def __getitem__(self, key: Hashable) -> Tensor:
        start, shape, dtype = self._index[key]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(start)
        self._file.readinto(_bytes_of(tensor))
        return tensor

    def joined(self) -> Tensor:
        """Return all the tensors, joined along the first axis and mapped from the file."""
        shapes = [shape for _, shape, _ in self._index.values()]
        dtype = next(iter(self._index.values()))[2]
        mapped = mmap.mmap(self._file.fileno(), 0)
        return torch.frombuffer(mapped, dtype=dtype).view(-1, *shapes[0][1:])


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
