"""Writes Wan weights in the formats that diffusers and Self-Forcing read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from fvtrain.tensors.tensor_files import write_values
from fvtrain_plugins.api import write_model
from fvtrain_plugins.wan.keys import to_original


def save_transformer(folder: Path, config: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    write_model(folder, {"_class_name": "WanTransformer3DModel"} | config, weights)


def save_self_forcing(path: Path, models: Mapping[str, Mapping[str, Tensor]]) -> None:
    """`torch.save` would need every tensor in memory, so it only leaves room for their values.

    A model that is given under two keys is stored once.
    """
    distinct = {id(weights): weights for weights in models.values()}
    with FakeTensorMode():
        blank_models = {
            identity: {
                f"model.{to_original(name)}": torch.empty(tensor.shape, dtype=tensor.dtype)
                for name, tensor in weights.items()
            }
            for identity, weights in distinct.items()
        }
    blanks = {key: blank_models[id(weights)] for key, weights in models.items()}
    with path.open("wb") as file, torch.serialization.skip_data(materialize_fake_tensors=True):
        try:
            torch.save(blanks, file)
        except RuntimeError as error:  # PyTorch fails again on closing, and hides a full disk
            raise error.__context__ or error from None
    with FakeTensorMode():
        slots = torch.load(path, weights_only=True)
    with path.open("r+b") as file:
        for key in {id(weights): key for key, weights in models.items()}.values():
            for slot, tensor in zip(slots[key].values(), models[key].values(), strict=True):
                file.seek(slot.untyped_storage()._checkpoint_offset)
                write_values(file, tensor)
