"""What a batch holds, and what methods make of it."""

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

STANDARD_FIELDS = ("prompts", "text", "latents", "trajectory")
OLD_FRAMES = "old_frames"  # in `batch.scratch`: how many of the sample's an earlier update made


class DataSource(Protocol):
    """It implements `load_data`."""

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
    """Those that a loss on `batch.sample` should cover: not given, and not made earlier."""
    _ = batch.sample  # whoever makes it says what is old
    return latents[:, :, max(condition_of(batch).given_frames, batch.scratch.get(OLD_FRAMES, 0)) :]


def shape_of(batch: Batch) -> Shape:
    """Of one sample's latents: the family's, unless the data has a `shape` for this batch."""
    channels, frames, height, width = batch.data.get("shape") or batch.run.get(FAMILY).latent_shape
    return channels, frames, height, width


def family_fields(run: Run) -> Sequence[DataField]:
    family = run.get(FAMILY)
    return family.data_fields if isinstance(family, Conditions) else ()


def fields_in_use(run: Run) -> set[str]:
    """Those that the condition is made from, and those that a plugin `reads`."""
    wanted = {"text", *(field.name for field in family_fields(run))}
    for plugin in run.plugins.values():
        wanted.update(getattr(plugin.instance, "reads", ()))
    return wanted


def require_field(run: Run, field: str, needed_by: str) -> None:
    held = run.get(DATA).fields
    if field not in held:
        raise UsageError(f"{needed_by} needs '{field}', but the data holds only {', '.join(held)}")


def check_fields(run: Run) -> None:
    """Refuse a misspelt name in `reads`, and data that the family cannot make a condition from."""
    held = getattr(run.find(DATA), "fields", None)
    if held is None:  # a source need not list its fields, and then any may come
        return
    declared = [*(field.name for field in family_fields(run)), *image_fields(run)]
    for field in declared:
        require_field(run, field, f"the model family '{name_of_family(run)}'")
    known = {*STANDARD_FIELDS, *declared, *held}
    for name, plugin in run.plugins.items():
        if unknown := [each for each in getattr(plugin.instance, "reads", ()) if each not in known]:
            raise UsageError(
                f"plugin '{name}' reads '{unknown[0]}', which neither the family nor the data "
                f"declares. {suggest(unknown[0], known)}"
            )


def require_text_alone(run: Run, needed_by: str) -> None:
    """For a tool that has nothing but prompts."""
    require_text_and_images_alone(run, needed_by)
    if (images := images_of(run)) and 0 not in images.counts:
        raise UsageError(f"{needed_by} has only prompts, but this model starts from an image")


def require_text_and_images_alone(run: Run, needed_by: str) -> None:
    """For a tool that has prompts, and any images that go with them."""
    if fields := family_fields(run):
        raise UsageError(
            f"{needed_by} has only prompts, but the model family '{name_of_family(run)}' also "
            f"needs {', '.join(field.name for field in fields)}"
        )
    family = run.get(FAMILY)
    if isinstance(family, Conditions):  # it may read `latents` without declaring them
        _without_images(family, {"text": torch.zeros(1, *family.codec.text_shape)})
