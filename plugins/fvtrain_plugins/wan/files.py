"""Writes Wan weights in the formats that diffusers and Self-Forcing read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain_plugins.api import write_model
from fvtrain_plugins.wan.keys import to_original


def save_transformer(folder: Path, config: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    write_model(folder, {"_class_name": "WanTransformer3DModel"} | config, weights)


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
