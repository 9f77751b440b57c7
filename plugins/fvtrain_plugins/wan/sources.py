"""Reads Wan configs and weights from folders, Hub repositories and single files."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain import Location, UsageError, suggest
from fvtrain_plugins.models.stored import read_tensors
from fvtrain_plugins.wan.keys import to_diffusers
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED

# Where the high-noise (or only) and the low-noise transformer may lie, in order of preference.
SUBFOLDERS = (("transformer/", "high_noise_model/", ""), ("transformer_2/", "low_noise_model/"))


class ModelFolder:
    """A local folder or a Hub repository, of which only the parts in use are downloaded."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def fetch(self, *patterns: str) -> Path:
        path = self.location.path
        if path.is_dir():
            return path
        if path.is_file():
            raise UsageError(f"{path} is a file; name it as `weights`, and a folder as `model`")
        if path.is_absolute():
            raise UsageError(f"the model folder {path} does not exist")
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(str(self.location), allow_patterns=list(patterns)))
        except Exception as error:  # the Hub client raises its own, its HTTP library's and OSError
            problem = "is no local folder, and could not be fetched from the Hub"
            raise UsageError(f"'{self.location}' {problem}: {error}") from None

    def read_json(self, name: str) -> dict[str, Any] | None:
        if self.location in PUBLISHED:
            return PUBLISHED[self.location].get(name)
        path = self.fetch("*config.json", "model_index.json") / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else None
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} is not a JSON object: {error}") from None

    def subfolder(self, low_noise: bool) -> str | None:
        found = (name for name in SUBFOLDERS[low_noise] if self.read_json(f"{name}config.json"))
        return next(found, None)

    def transformer(self, low_noise: bool) -> tuple[str, dict[str, Any]]:
        """A transformer's subfolder and config. With one transformer, both experts get it."""
        subfolder = self.subfolder(low_noise) or self.subfolder(False)
        if subfolder is None:
            raise UsageError(
                f"{self.location} holds neither transformer/config.json nor config.json"
            )
        return subfolder, _diffusers_config(self.read_json(f"{subfolder}config.json") or {})

    def weights(self, subfolder: str) -> dict[str, Tensor]:
        folder = self.fetch(f"{subfolder}*.json", f"{subfolder}*.safetensors") / subfolder
        # Variants such as `diffusion_pytorch_model.fp16.safetensors` repeat the same tensors.
        files = [path for path in sorted(folder.glob("*.safetensors")) if "." not in path.stem]
        files = files or sorted(folder.glob("*.safetensors"))
        if not files:
            raise UsageError(f"{folder} holds no .safetensors weights")
        return {name: t for path in files for name, t in read_weights(path, None, ())[0].items()}


def _diffusers_config(config: dict[str, Any]) -> dict[str, Any]:
    if "dim" not in config:
        return DEFAULTS | {key: value for key, value in config.items() if not key.startswith("_")}
    renamed = {
        "num_heads": "num_attention_heads",
        "in_dim": "in_channels",
        "out_dim": "out_channels",
    }
    original = {renamed.get(key, key): value for key, value in config.items()}
    known = DEFAULTS | {key: value for key, value in original.items() if key in DEFAULTS}
    return known | {"attention_head_dim": config["dim"] // known["num_attention_heads"]}


def read_weights(
    path: Path, key: str | None, preferred: tuple[str, ...]
) -> tuple[dict[str, Tensor], str | None]:
    """A file's tensors under diffusers' names, and the top-level key that they came from."""
    stored: Any = read_tensors(path) if path.suffix == ".safetensors" else _unpickle(path)
    keys = [name for name, value in stored.items() if isinstance(value, dict)]
    if key is not None and key not in keys:
        raise UsageError(f"{path} has no weights under the key '{key}'. {suggest(key, keys)}")
    key = key or next((name for name in preferred if name in keys), None)
    tensors = {
        to_diffusers(name): value
        for name, value in (stored[key] if key else stored).items()
        if isinstance(value, Tensor)
    }
    if not tensors:
        raise UsageError(
            f"{path}: choose the weights with `key`; it has {', '.join(keys) or 'none'}"
        )
    return tensors, key


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than plain data, so it is not loaded"
        ) from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{path} is not a readable PyTorch checkpoint: {error}") from None
    if not isinstance(stored, dict):
        raise UsageError(f"{path} holds a {type(stored).__name__}, not a dict of weights")
    return stored
