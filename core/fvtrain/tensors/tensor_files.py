"""Writes safetensors files a tensor at a time.

The library's own writer needs every tensor in memory at once, and ignores the umask.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

PIECE_BYTES = 2**20
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    # With the widest types first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    start = 0
    for name in names:
        tensor = tensors[name]
        end = start + tensor.numel() * tensor.itemsize
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the values begin at a multiple of 8 bytes
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            write_values(file, tensors[name])


def write_values(file: BinaryIO, tensor: Tensor) -> None:
    """Write a tensor's bytes a few rows at a time, as computing a lazy one takes extra memory."""
    pieces: Iterable[Tensor] = [tensor]
    if tensor.nbytes > PIECE_BYTES:
        rows = max(1, len(tensor) * PIECE_BYTES // tensor.nbytes)
        pieces = (tensor[first : first + rows] for first in range(0, len(tensor), rows))
    for piece in pieces:
        file.write(piece.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
