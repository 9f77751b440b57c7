"""Stand-ins that let a recipe run with no weights, text encoder or data, and with few blocks."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fvtrain import Batch, Recipe, Run, UsageError, hookimpl, load_plugins
from fvtrain_plugins.models.family import family_of
from fvtrain_plugins.weights.files import is_here


class Sketch:
    """Replaces the data plugin, and tells the Wan family to build empty, shallow models."""

    provides = ("sketch", "data")
    depths: Mapping[int, int]  # a model's number of blocks, to the number that is run

    def __init__(self) -> None:
        self.fields = ("prompts", "text", "latents")
        self.around: Any = lambda: None

    @hookimpl(trylast=True)
    def configure(self, run: Run) -> None:
        family = family_of(run)
        family.codec = _BlankText(family.codec)  # type: ignore[assignment]

    @hookimpl
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any]:
        family, prompts = family_of(run), [""] * len(batch)
        data = {"prompts": prompts, "text": family.codec.encode_text(prompts)}
        if any("latents" in getattr(p.instance, "reads", ()) for p in run.plugins.values()):
            data["latents"] = torch.empty(len(batch), *family.latent_shape)
        return data

    @hookimpl
    def around_region(self) -> AbstractContextManager[None] | None:
        context: AbstractContextManager[None] | None = self.around()
        return context


class _BlankText:
    def __init__(self, codec: Any) -> None:
        self.codec = codec

    def __getattr__(self, name: str) -> Any:
        return getattr(self.codec, name)

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        return torch.empty(len(prompts), *self.codec.text_shape)


def sketched(recipe: Recipe, depths: Mapping[int, int]) -> Recipe:
    """`recipe` without its data and observers."""
    recipe, plugins = deepcopy(recipe), load_plugins(recipe)
    if "wan" not in plugins:
        raise UsageError(
            f"{recipe.name} does not select plugins.wan, the only family that plan knows"
        )
    for name, plugin in plugins.items():
        if "data" in getattr(plugin.instance, "provides", ()) or plugin.kind == "observer":
            recipe.override(f"plugins.{name}.enabled=false")
    tables = recipe.values["plugins"]
    if "stored_weights" in plugins:  # a stored model has its own size, but need not exist yet
        files = plugins["stored_weights"].instance.options.roles
        tables["stored_weights"]["roles"] = {
            role: file for role, file in files.items() if is_here(file)
        }
        tables["stored_weights"].pop("bases", None)
    if "predictor_v4" in plugins:
        count = len(tables["predictor_v4"]["source_blocks"])
        tables["predictor_v4"] |= {"init": False, "source_blocks": list(range(count))}
    if "vsa" in plugins:
        tables["vsa"] |= {"backend": "torch", "rate": 0.0, "linear_steps": 0}
    for options in recipe.values.get("roles", {}).values():
        options.pop("compile", None)
    recipe.override("run.device=cpu")
    tables["sketch"], recipe.classes["sketch"] = {}, type("Sketch", (Sketch,), {"depths": depths})
    return recipe
