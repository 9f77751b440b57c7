"""Reads a PyTorch DCP folder without running code from it."""

import pickle
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader

from fvtrain.errors import UsageError

# Not BytesStorageMetadata: PyTorch would unpickle such an entry, and fvtrain writes none.
_RECORDS = (
    "TensorStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
)
ALLOWED = (
    *(f"torch.distributed.checkpoint.metadata:{name}" for name in _RECORDS),
    "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem:_StorageInfo",
    "torch:Size",
    "torch.serialization:_get_layout",
    "pathlib*:PosixPath",
)


class DataOnlyReader(FileSystemReader):
    """DCP's index is a pickle. This admits only the plain records that DCP writes there."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        listed = any(fnmatchcase(f"{module}:{name}", glob) for glob in ALLOWED)
        if "." in name or not (is_dtype or listed):
            raise UsageError(f"the checkpoint's index refers to {module}.{name}, which is not data")
        return super().find_class(module, name)
