"""Gives a denoiser's blueprint the layers of the recipe's controls."""

from collections.abc import Collection

import torch

from fvtrain import Blueprint, Role, Run, UsageError
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.control_layers import ControlLayers
from fvtrain_plugins.protocols.family import family_of, name_of_family


def add_controls(run: Run, blueprint: Blueprint) -> dict[str, str]:
    """Return the control of each new tensor. One that the weights lack gets its initial value."""
    family, module = family_of(run), blueprint.module
    added: dict[str, str] = {}
    for control in Control.all_of(run):
        layers = getattr(module, "controls", None)
        if not isinstance(layers, ControlLayers):
            raise UsageError(
                f"the model family '{name_of_family(run)}' cannot take the control "
                f"'{control.name}', as its module has no ControlLayers"
            )
        channels = control.shape(family.latent_shape, family.codec.stride[0])[0]
        with torch.device("meta"):
            new = layers.add(control, channels, list(blueprint.blocks))
        with run.random.at("control", control.name).seeded():
            initial = control.layer(channels, layers.width, layers.patch).state_dict()
        for path, layer in module.named_modules():
            if layer not in new:
                continue
            added |= {f"{path}.{name}": control.name for name in initial}
            if blueprint.weights is None:
                layer.to_empty(device="cpu").load_state_dict(initial)
            else:
                for name, tensor in initial.items():
                    blueprint.weights.setdefault(f"{path}.{name}", tensor)
    return added


def refuse_unlearned(run: Run, role: Role, added: dict[str, str], stored: Collection[str]) -> None:
    """Only a student that learns may start without a control. Any other role would ignore it."""
    if role.kind == "student" and (role.trainable or not run.training):
        return
    for name in sorted(added.keys() - {*stored}):
        raise UsageError(
            f"role '{role.name}' has never learned '{added[name]}': its weights lack {name}. "
            f"Fine-tune a model with that control first, and start '{role.name}' from it"
        )
