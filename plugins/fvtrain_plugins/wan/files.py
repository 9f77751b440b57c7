"""Writes Wan weights in the formats that diffusers and Self-Forcing read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain import write_tensors
from fvtrain_plugins.wan.keys import to_original


def save_transformer(folder: Path, config: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"_class_name": "WanTransformer3DModel"} | config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_tensors(folder / "diffusion_pytorch_model.safetensors", weights, {"format": "pt"})


def save_adapter(path: Path, factors: Mapping[str, Tensor], peft_config: dict[str, Any]) -> None:
    """As diffusers' `load_lora_weights` reads it."""
    config = {f"transformer.{key}": value for key, value in peft_config.items()}
    header = {"format": "pt", "lora_adapter_metadata": json.dumps(config)}
    write_tensors(path, {f"transformer.{name}": t for name, t in factors.items()}, header)


def save_self_forcing(path: Path, models: Mapping[str, Mapping[str, Tensor]]) -> None:
    # Tensors that view one mapped file would each drag the whole file along.
    renamed = {
        key: {f"model.{to_original(name)}": tensor.clone() for name, tensor in weights.items()}
        for key, weights in models.items()
    }
    with path.open("wb") as file:
        try:
            torch.save(renamed, file)
        except RuntimeError as error:  # PyTorch fails again on closing, and hides a full disk
            raise error.__context__ or error from None
