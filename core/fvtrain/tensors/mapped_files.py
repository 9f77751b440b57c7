"""Reads the rows that a rank needs from a memory-mapped file, as one range of bytes.

Left to page faults, a network file system serves a mapped file at some tens of MiB a second.
"""

from contextlib import suppress
from pathlib import Path

from torch import Tensor

from fvtrain.tensors.lazy import Rows

REQUEST_BYTES = 2**24


def note_file_offset(tensor: Tensor, path: Path, offset: int) -> None:
    """Record that the mapped `tensor` begins at byte `offset` of `path`. Views inherit this."""
    vars(tensor.untyped_storage())["mapped_from"] = path, offset - tensor.data_ptr()


def read_rows(tensor: Tensor, rows: Rows) -> Tensor:
    """`tensor[rows]`. If it is mapped from a file, those bytes are in the page cache by then."""
    part = tensor[rows]
    is_plain = type(tensor) is Tensor and part.numel() > 0
    if is_plain and (origin := getattr(part.untyped_storage(), "mapped_from", None)):
        path, shift = origin
        last = sum((size - 1) * step for size, step in zip(part.shape, part.stride(), strict=True))
        prefetch(path, part.data_ptr() + shift, (last + 1) * part.itemsize)
    return part


def prefetch(path: Path, start: int, size: int) -> None:
    """Bring a range of a file into the page cache, which the ranks of a node share."""
    buffer = memoryview(bytearray(min(size, REQUEST_BYTES)))
    # A mapping outlives its file's name, as when a checkpoint is rotated away.
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        file.seek(start)
        while size > 0 and (count := file.readinto(buffer[:size])):
            size -= count
