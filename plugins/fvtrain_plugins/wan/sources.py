"""Reads Wan configs and weights from folders, Hub repositories and single files."""

from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.wan.keys import to_diffusers
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED
from fvtrain_plugins.weights.files import (
    STOCK_NAME,
    read_folder,
    refuse_gguf_in,
    refuse_other_formats,
)
from fvtrain_plugins.weights.pipelines import PipelineFolder, read_json

# Where the high-noise (or only) and the low-noise transformer may lie, in order of preference.
FIRST_FOLDERS = ("transformer/", "high_noise_model/", "")
LOW_NOISE_FOLDERS = ("transformer_2/", "low_noise_model/")
# Wan's own image-to-video conversion left these in, and diffusers skips them.
UNUSED = ".norm_added_q."


def weight_patterns(subfolder: str) -> tuple[str, ...]:
    return (f"{subfolder}*.safetensors", f"{subfolder}*.json", f"{subfolder}{STOCK_NAME}.bin")


class ModelFolder(PipelineFolder):
    """A model's folder or Hub repository, in diffusers' layout or in Wan's original one."""

    def read_json(self, name: str) -> dict[str, Any] | None:
        if self.location.exists():
            refuse_other_formats(self.location.path)  # one file, named in place of a folder
        if self.location in PUBLISHED and (download := self.download(name)):
            # A published model can be checked and planned before it is downloaded.
            folder = download.cached()
            return read_json(folder / name) if folder else PUBLISHED[self.location].get(name)
        return super().read_json(name)

    def subfolder(self, low_noise: bool) -> str | None:
        index = self.read_json("model_index.json") or {}
        if low_noise and index.get("transformer_2") == [None, None]:
            return None  # whatever such a folder holds, it is no part of the pipeline
        candidates = LOW_NOISE_FOLDERS if low_noise else FIRST_FOLDERS
        return next((name for name in candidates if self.read_json(f"{name}config.json")), None)

    def transformer(self, low_noise: bool) -> tuple[str, dict[str, Any]]:
        """Return a transformer's subfolder and config. If there is one, both experts get it."""
        subfolder = self.subfolder(low_noise) or self.subfolder(False)
        if subfolder is None:
            refuse_gguf_in(self.location.path)
            raise UsageError(
                f"{self.location} holds neither transformer/config.json nor config.json"
            )
        config = self.read_json(f"{subfolder}config.json") or {}
        if config.get("quantization_config"):
            raise UsageError(f"{self.location} has a quantization_config; use its plain weights")
        return subfolder, _diffusers_config(config)

    def transformer_config(self) -> dict[str, Any] | None:
        """Return the first transformer's config, or None for a pipeline of only encoders."""
        subfolder = self.subfolder(low_noise=False)
        if subfolder is None:
            return None
        return _diffusers_config(self.read_json(f"{subfolder}config.json") or {})

    def replaces_first_frame(self) -> bool:
        return bool((self.read_json("model_index.json") or {}).get("expand_timesteps"))

    def is_original(self, subfolder: str) -> bool:
        """Whether the transformer there has Wan's own kind of config, and not diffusers'."""
        return "dim" in (self.read_json(f"{subfolder}config.json") or {})

    def weights(self, subfolder: str) -> dict[str, Tensor]:
        folder = self.fetch(*weight_patterns(subfolder)) / subfolder
        return with_diffusers_names(read_folder(folder), folder)


def _diffusers_config(config: dict[str, Any]) -> dict[str, Any]:
    if "dim" not in config:
        return DEFAULTS | {key: value for key, value in config.items() if not key.startswith("_")}
    spellings = {
        "num_heads": "num_attention_heads",
        "in_dim": "in_channels",
        "out_dim": "out_channels",
    }
    original = {spellings.get(key, key): value for key, value in config.items()}
    known = DEFAULTS | {key: value for key, value in original.items() if key in DEFAULTS}
    return known | {"attention_head_dim": config["dim"] // known["num_attention_heads"]}


def with_diffusers_names(tensors: dict[str, Tensor], source: Path) -> dict[str, Tensor]:
    origins: dict[str, str] = {}  # the stored name for each of diffusers'
    for name in tensors:
        if UNUSED in name:
            continue
        if (first := origins.setdefault(to_diffusers(name), name)) != name:
            raise UsageError(f"{source}: '{first}' and '{name}' are two values for one tensor")
    return {new_name: tensors[old_name] for new_name, old_name in origins.items()}
