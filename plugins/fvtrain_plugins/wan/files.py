"""Writes Wan weights in the formats that diffusers and Self-Forcing read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from fvtrain_plugins.wan.keys import to_original


def save_transformer(folder: Path, config: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"_class_name": "WanTransformer3DModel"} | config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(dict(weights), folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})


def save_self_forcing(path: Path, models: Mapping[str, Mapping[str, Tensor]]) -> None:
    # Tensors that view one mapped file would each drag the whole file along.
    renamed = {
        key: {f"model.{to_original(name)}": tensor.clone() for name, tensor in weights.items()}
        for key, weights in models.items()
    }
    torch.save(renamed, path)
