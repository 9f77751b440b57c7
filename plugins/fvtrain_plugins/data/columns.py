"""FastVideo's Parquet layout: a tensor X is the columns `X_bytes`, `X_shape` and `X_dtype`."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

METADATA_KEY = b"fvtrain"  # in a file's schema: the record of what the file was made from
PIL_IMAGE = "pil_image"  # FastVideo's i2v schema has it. It is empty, as no training reads it


def tensor_fields(name: str) -> list[tuple[str, Any]]:
    types = {"bytes": pa.binary(), "shape": pa.list_(pa.int64()), "dtype": pa.string()}
    return [(f"{name}_{part}", kind) for part, kind in types.items()]


TEXT_SCHEMA = pa.schema(
    [("id", pa.string()), *tensor_fields("text_embedding"), ("caption", pa.string())]
)
VIDEO_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        *tensor_fields("vae_latent"),
        *tensor_fields("text_embedding"),
        *((name, pa.string()) for name in ("file_name", "caption", "media_type")),
        *((name, pa.int64()) for name in ("width", "height", "num_frames")),
        *((name, pa.float64()) for name in ("duration_sec", "fps")),
    ]
)


def tensor_columns(name: str) -> list[str]:
    return [column for column, _ in tensor_fields(name)]


def pack(name: str, tensor: Tensor) -> dict[str, Any]:
    values = (tensor.float().cpu().numpy().tobytes(), list(tensor.shape), "float32")
    return dict(zip(tensor_columns(name), values, strict=True))


def fingerprints(codec: object, parts: Iterable[str], download: bool = True) -> dict[str, str]:
    """Return the fingerprint of each of `parts` that the codec can identify."""
    if not hasattr(codec, "fingerprint_of"):
        return {}
    return {part: digest for part in parts if (digest := codec.fingerprint_of(part, download))}


def unpack(data: Any, shape: list[int], dtype: str | None) -> Tensor:
    """Return a read-only view of a stored tensor. Its size decides: FastVideo ignores `dtype`."""
    count = math.prod(shape)
    kind = torch.float32
    if len(data) != kind.itemsize * count:
        kind = getattr(torch, str(dtype).removeprefix("torch."), kind)
    fits = isinstance(kind, torch.dtype) and len(data) == kind.itemsize * count
    if not fits or len(data) == 0:
        raise ValueError(f"{len(data)} bytes do not make a {dtype} tensor of shape {shape}")
    # PyTorch first asks to write, and pyarrow before 26 refuses in a way that it does not expect.
    return torch.frombuffer(memoryview(data), dtype=kind).view(shape)


warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)
