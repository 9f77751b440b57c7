"""Reads weight files and diffusers folders. Nothing is read from the disk until it is used."""

import json
import pickle
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fvtrain import Checkpoint, Location, UsageError
from fvtrain.errors import listed, suggest
from fvtrain_plugins.weights.mapping import mapped, tensors_in
from fvtrain_plugins.weights.quantised import dequantised
from fvtrain_plugins.weights.rules import RULES
from fvtrain_plugins.weights.verifying import verify

FORMAT_VERSION = 1
STOCK_NAME = "diffusion_pytorch_model"
_GGUF = "a GGUF file, which fvtrain does not read; use the model's .safetensors, in bf16 or fp8"
_WEB_PAGE = "a web page, and not the file that the page is about; download that with `hf download`"
_BY_FIRST_BYTES = {
    b"gguf": _GGUF,
    b"version https://git-lfs": "a Git LFS pointer; get the weights with `git lfs pull`",
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
}


def _sharded_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint that holds this weight file only as shards, if there is one."""
    if path.exists() or not (path.parent / "state.json").is_file():
        return None
    checkpoint = Checkpoint(path.parent)
    return checkpoint if path.name in checkpoint.in_shards else None


def file_exists(path: Path) -> bool:
    return path.exists() or _sharded_checkpoint(path) is not None


def is_available(file: Location) -> bool:
    """Whether the file is on this machine. One on the Hub may not be downloaded yet."""
    return file.exists() if file.download else file_exists(file.path)


def is_pickle(path: Path) -> bool:
    if path.suffix == ".safetensors" or not path.is_file():
        return False
    # A file in the Hub's cache, reached through a link, has no suffix.
    with path.open("rb") as file:
        return file.read(9)[8:] != b"{"  # safetensors: 8 bytes of length, then JSON


def read_metadata(path: Path) -> dict[str, str]:
    if checkpoint := _sharded_checkpoint(path):
        return dict(checkpoint.in_shards[path.name]["header"])
    try:
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        refuse_other_formats(path)
        raise UsageError(f"{path} is not a readable safetensors file: {error}") from None
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise UsageError(f"{path} has format_version {version}, which needs a newer fvtrain")
    return metadata


def header_of(path: Path) -> dict[str, str]:
    """Return any weight file's metadata. A PyTorch file or an adapter's folder has none."""
    return {} if path.is_dir() or is_pickle(path) else read_metadata(path)


def is_whole(path: Path) -> bool:
    """Whether fvtrain saved a whole model at `path`, and not a part such as a LoRA adapter."""
    return header_of(path).get("whole") == "True"


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return a safetensors file's tensors as stored. A checkpoint's file is verified first."""
    verify([path])
    return _read_safetensors(path)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    if checkpoint := _sharded_checkpoint(path):
        return checkpoint.read_shards(path.name)
    read_metadata(path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first_value = file.tell()
    names = sorted(header.keys() - {"__metadata__"})
    offsets = [first_value + header[name]["data_offsets"][0] for name in names]
    return mapped(path, partial(_map_safetensors, path, names), offsets)


def _map_safetensors(path: Path, names: list[str]) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in names}


def read_file(
    path: Path, key: str | None = None, preferred: Sequence[str] = ()
) -> tuple[dict[str, Tensor], str | None]:
    """Return a file's dequantised tensors, and the top-level key that they came from.

    It reads no value, so it leaves `verify` to the caller, whose ranks can share that work.
    """
    tensors, key = _select_entry(path, _open_file(path), key, preferred)
    return dequantised(tensors, str(path), [header_of(path)]), key


def names_in(path: Path, key: str | None, preferred: Sequence[str]) -> list[str]:
    """Return the stored names of the tensors that `read_file` would choose."""
    stored = _outline(path) if is_pickle(path) else _read_safetensors(path)
    return list(_select_entry(path, stored, key, preferred)[0])


def _select_entry(
    path: Path, stored: dict[str, Any], key: str | None, preferred: Sequence[str]
) -> tuple[dict[str, Tensor], str | None]:
    keys = [name for name, value in stored.items() if isinstance(value, dict)]
    if key is not None and key not in keys:
        raise UsageError(f"{path} has no weights under the key '{key}'. {suggest(key, keys)}")
    chosen = [key] if key else _preferred_entries(keys, preferred)
    entries = [item for name in chosen for item in stored[name].items()] or stored.items()
    tensors = {str(name): value for name, value in entries if isinstance(value, Tensor)}
    if not tensors:
        raise UsageError(
            f"{path}: choose the weights with `key`; it has {listed(map(str, keys)) or 'none'}"
        )
    if chosen and (nested := [str(name) for name, value in entries if _holds_tensors(value)]):
        raise UsageError(f"{path}: '{chosen[0]}' has further weights under {listed(nested)}")
    return tensors, chosen[0] if chosen else None


def _holds_tensors(value: object) -> bool:
    return isinstance(value, dict) and bool(tensors_in(value)) and RULES.get().nested_entries


def _preferred_entries(keys: Sequence[str], preferred: Sequence[str]) -> list[str]:
    """LongLive keeps a model's adapter under NAME_lora, beside the model or without it."""
    for name in preferred:
        adapter = [f"{name.removesuffix('_ema')}_lora"] if RULES.get().nested_entries else []
        if name in keys or f"{name}_lora" in keys:
            return [entry for entry in (name, *adapter) if entry in keys]
    return []


def read_folder(folder: Path) -> dict[str, Tensor]:
    """Return the tensors of the files that stock diffusers would load from a model's folder."""
    tensors: dict[str, Tensor] = {}
    index = folder / f"{STOCK_NAME}.safetensors.index.json"
    files = _weight_files(folder)
    verify(files)
    for path in files:
        part = _open_file(path)
        if not index.is_file() and (repeated := sorted(part.keys() & tensors.keys())):
            raise UsageError(f"{folder}: several files hold {listed(repeated)}; remove stale ones")
        tensors |= part
    return dequantised(tensors, str(folder), map(header_of, files))


def refuse_other_formats(path: Path) -> None:
    """Recognise a file by its first bytes, as it may have any name."""
    try:
        with path.open("rb") as file:
            start = file.read(32).lower()
    except OSError:
        return  # the caller reports this when it reads the file
    if not start:
        raise UsageError(f"{path} is empty; copy or download it again")
    for magic, description in _BY_FIRST_BYTES.items():
        if start.startswith(magic):
            raise UsageError(f"{path} is {description}")


def refuse_gguf_in(folder: Path) -> None:
    """Name a GGUF file as the reason why no weights were found in `folder`."""
    if files := sorted(folder.glob("*.gguf")):
        raise UsageError(f"{files[0]} is {_GGUF}")


def _open_file(path: Path) -> dict[str, Any]:
    if not is_pickle(path):
        return _read_safetensors(path)
    # Only on the meta device does PyTorch say where in the file a storage lies.
    meta_tensors: list[Any] = tensors_in(_outline(path))
    offsets = [
        tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
        for tensor in meta_tensors
    ]
    return mapped(path, partial(_unpickle, path, "cpu"), offsets)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / f"{STOCK_NAME}.safetensors.index.json"
    if index.is_file():
        shards = [folder / name for name in sorted(_shard_names(index))]
        if missing := [path.name for path in shards if not path.is_file()]:
            raise UsageError(f"{folder} lacks {listed(missing)}, which its index lists")
        return shards
    for name in (f"{STOCK_NAME}.safetensors", f"{STOCK_NAME}.bin"):
        if (folder / name).is_file():
            return [folder / name]
    # diffusers would give up here. Other programs name their files freely.
    files = [path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith(".")]
    if not files:
        refuse_gguf_in(folder)
        raise UsageError(f"{folder} holds no .safetensors weights")
    # Variants, such as `NAME.fp16.safetensors`, repeat the others.
    return [path for path in files if "." not in path.stem] or files


def _shard_names(index: Path) -> Iterable[str]:
    try:
        return {Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is no index of shards: {error!r}") from None


def _outline(path: Path) -> dict[str, Any]:
    """Unpickle on the meta device. That is slow, so it is done once for each version of a file."""
    status = path.stat()
    return _cached_outline(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=8)
def _cached_outline(path: Path, version: tuple[int, ...]) -> dict[str, Any]:
    return _unpickle(path, "meta")


def _unpickle(path: Path, device: str) -> dict[str, Any]:
    refuse_other_formats(path)
    try:
        stored = torch.load(path, map_location=device, weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than plain data, so it is not loaded"
        ) from None
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(f"{path} is not a readable PyTorch checkpoint: {error}") from None
    if not isinstance(stored, dict):
        raise UsageError(f"{path} holds a {type(stored).__name__}, not a dict of weights")
    return stored
