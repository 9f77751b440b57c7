"""The fields of a batch, the condition that is made from them, and checks of both."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fvtrain import Batch, Run, Service, UsageError
from fvtrain.errors import suggest
from fvtrain_plugins.protocols.abilities import Conditions, DataField
from fvtrain_plugins.protocols.condition import Condition
from fvtrain_plugins.protocols.family import FAMILY, Family, Shape, name_of_family
from fvtrain_plugins.protocols.images import TakesImages, image_fields, images_of

LOSS_MASK = "loss_mask"  # [B, 1, F, H, W] weights for the latents, if the data has any
STANDARD_FIELDS = ("prompts", "text", "latents", "trajectory", LOSS_MASK)


class DataSource(Protocol):
    """The plugin that implements `load_data`."""

    @property
    def fields(self) -> Sequence[str]:
        """The keys of `batch.data` that it can supply."""


DATA = Service[DataSource]("data")
SAMPLE = Service[object]("sample")  # the plugin that implements `make_sample`


def condition_of(batch: Batch) -> Condition:
    return condition_from(batch.run.get(FAMILY), batch.data)


def condition_from(family: Family, data: Mapping[str, Any]) -> Condition:
    condition = _without_images(family, data)
    if isinstance(family, TakesImages) and family.images:
        return family.images.added_to(condition, data)
    return condition


def _without_images(family: Family, data: Mapping[str, Any]) -> Condition:
    if not isinstance(family, Conditions):
        return Condition(data["text"], given=data.get("given"))
    try:
        return family.condition(data)
    except KeyError as error:
        raise UsageError(
            f"the family makes its condition from {error}, but here there is only {', '.join(data)}"
        ) from error


def new_frames(batch: Batch, latents: Tensor) -> Tensor:
    """Cut `latents` to the frames that a loss on `batch.sample` should cover.

    That drops given frames, and the `batch.scratch["old_frames"]` that an earlier update made.
    """
    _ = batch.sample  # making the sample sets "old_frames"
    skipped = max(condition_of(batch).given_frames, batch.scratch.get("old_frames", 0))
    return latents[:, :, skipped:]


def shape_of(batch: Batch) -> Shape:
    """The shape of one sample's latents: the batch's `shape` field, or else the family's."""
    channels, frames, height, width = batch.data.get("shape") or batch.run.get(FAMILY).latent_shape
    return channels, frames, height, width


def family_fields(run: Run) -> Sequence[DataField]:
    family = run.get(FAMILY)
    return family.data_fields if isinstance(family, Conditions) else ()


def fields_in_use(run: Run) -> set[str]:
    """The fields that the condition is made from, and those that a plugin `reads`."""
    wanted = {"text", *(field.name for field in family_fields(run))}
    for plugin in run.plugins.values():
        wanted.update(getattr(plugin.instance, "reads", ()))
    return wanted


def require_field(run: Run, field: str, needed_by: str) -> None:
    if field not in run.get(DATA).fields:
        available = ", ".join(run.get(DATA).fields)
        raise UsageError(f"{needed_by} needs '{field}', but the data holds only {available}")


def check_fields(run: Run) -> None:
    """Refuse a misspelt name in `reads`, and data that the family cannot make a condition from."""
    available = getattr(run.find(DATA), "fields", None)
    if available is None:  # a source need not list its fields, and then any may come
        return
    declared = [*(field.name for field in family_fields(run)), *image_fields(run)]
    for field in declared:
        require_field(run, field, f"the model family '{name_of_family(run)}'")
    known = {*STANDARD_FIELDS, *declared, *available}
    for name, plugin in run.plugins.items():
        for field in getattr(plugin.instance, "reads", ()):
            if field not in known:
                raise UsageError(
                    f"plugin '{name}' reads '{field}', which neither the family nor the data "
                    f"declares. {suggest(field, known)}"
                )


def require_text_alone(run: Run, needed_by: str) -> None:
    """Refuse a model that needs more than prompts."""
    require_text_and_images_alone(run, needed_by)
    if (images := images_of(run)) and 0 not in images.counts:
        raise UsageError(f"{needed_by} has only prompts, but this model starts from an image")


def require_text_and_images_alone(run: Run, needed_by: str) -> None:
    """Refuse a model that needs more than prompts and their images."""
    if fields := family_fields(run):
        raise UsageError(
            f"{needed_by} has only prompts, but the model family '{name_of_family(run)}' also "
            f"needs {', '.join(field.name for field in fields)}"
        )
    family = run.get(FAMILY)
    if isinstance(family, Conditions):  # it may read `latents` without declaring them
        _without_images(family, {"text": torch.zeros(1, *family.codec.text_shape)})
