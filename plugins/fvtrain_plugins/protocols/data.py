"""The fields of a batch, the condition that is made from them, and checks of both."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, get_args

import torch
from torch import Tensor

from fvtrain import Batch, Run, Service, UsageError
from fvtrain.errors import suggest
from fvtrain.plugins.host import RunView
from fvtrain_plugins.protocols.abilities import Conditions, DataField
from fvtrain_plugins.protocols.condition import Condition
from fvtrain_plugins.protocols.control import Control, Site
from fvtrain_plugins.protocols.family import FAMILY, Family, Shape, name_of_family
from fvtrain_plugins.protocols.images import TakesImages, image_fields, images_of

LOSS_MASK = "loss_mask"  # [B, 1, F, H, W] weights for the latents, if the data has any
STANDARD_FIELDS = ("prompts", "text", "latents", "trajectory", LOSS_MASK)


class DataSource(Protocol):
    """The plugin that implements `load_data`."""

    @property
    def fields(self) -> Sequence[str]:
        """The keys of `batch.data` that it can supply."""


class Streams(Protocol):
    """The plugin whose rollouts go on from update to update. Controls need both members."""

    @property
    def frames(self) -> int:
        """The latent frames of a whole stream."""

    def first_frame(self, batch: Batch) -> int:
        """Where `batch.sample` begins within its stream."""


STREAMS = Service[Streams]("streams")
DATA = Service[DataSource]("data")
SAMPLE = Service[object]("sample")  # the plugin that implements `make_sample`


def condition_of(batch: Batch, *, whole_stream: bool = False) -> Condition:
    """The condition of `batch.sample`, which in long tuning is one clip of a stream."""
    condition, streams = condition_from(batch.run, batch.data), batch.run.find(STREAMS)
    if streams is None or whole_stream:
        return condition
    for control in Control.all_of(batch.run):
        first, frames = streams.first_frame(batch), shape_of(batch)[1]
        values = condition.extras[control.name][:, :, first : first + frames]
        if control.is_action:  # none leads into a clip's first frame
            values = torch.cat([torch.zeros_like(values[:, :, :1]), values[:, :, 1:]], dim=2)
        condition.extras[control.name] = values
    return condition


def condition_from(run: RunView, data: Mapping[str, Any]) -> Condition:
    family = run.get(FAMILY)
    condition = _without_images(family, data)
    if isinstance(family, TakesImages) and family.images:
        condition = family.images.added_to(condition, data)
    controls = {name: data[name] for name in control_names(run) if name in data}
    return Condition(condition.text, condition.extras | controls, condition.given)


def control_names(run: RunView) -> list[str]:
    return [control.name for control in Control.all_of(run)]


def controlled_shape(run: RunView, shape: Shape | None = None) -> Shape:
    """The latents that a training sample's controls must cover: a clip's, or a whole stream's."""
    channels, frames, height, width = shape or run.get(FAMILY).latent_shape
    streams = run.find(STREAMS)
    return channels, streams.frames if streams else frames, height, width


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
    wanted = {"text", *(field.name for field in family_fields(run)), *control_names(run)}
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
    for name in control_names(run):
        require_field(run, name, "the model")
    known = {*STANDARD_FIELDS, *declared, *available}
    for name, plugin in run.plugins.items():
        for field in getattr(plugin.instance, "reads", ()):
            if field not in known:
                raise UsageError(
                    f"plugin '{name}' reads '{field}', which neither the family nor the data "
                    f"declares. {suggest(field, known)}"
                )


def check_controls(run: Run) -> None:
    names = {*STANDARD_FIELDS, *(field.name for field in family_fields(run)), *image_fields(run)}
    for name, plugin in run.plugins.items():
        if not isinstance(control := getattr(plugin.instance, "control", None), Control):
            continue
        if plugin.kind != "model":
            raise UsageError(f"plugin '{name}' has a control, so its `kind` must be \"model\"")
        if control.name in names or not re.fullmatch("[a-z][a-z0-9_]*", control.name):
            raise UsageError(
                f"plugin '{name}' needs another name for its control than '{control.name}': one "
                "of small letters, digits and _ that no other field has"
            )
        if control.adds_to not in get_args(Site):
            problem = f"adds to '{control.adds_to}'. {suggest(control.adds_to, get_args(Site))}"
            raise UsageError(f"the control '{control.name}' {problem}")
        names.add(control.name)
    if len(both := [c.name for c in Control.all_of(run) if c.adds_to == "attention"]) > 1:
        raise UsageError(f"only one control may add to attention, but {' and '.join(both)} do")


def require_text_alone(run: Run, needed_by: str, *, or_controls: bool = False) -> None:
    """Refuse a model that needs more than prompts."""
    require_text_and_images_alone(run, needed_by)
    if not or_controls and (names := control_names(run)):
        raise UsageError(f"{needed_by} has only prompts, but this model also takes {names[0]}")
    if (images := images_of(run)) and 0 not in images.counts:
        raise UsageError(f"{needed_by} has only prompts, but this model starts from an image")


def require_text_and_images_alone(run: Run, needed_by: str) -> None:
    """Refuse a model that needs more than prompts, with their images and controls."""
    if fields := family_fields(run):
        raise UsageError(
            f"{needed_by} has only prompts, but the model family '{name_of_family(run)}' also "
            f"needs {', '.join(field.name for field in fields)}"
        )
    family = run.get(FAMILY)
    if isinstance(family, Conditions):  # it may read `latents` without declaring them
        _without_images(family, {"text": torch.zeros(1, *family.codec.text_shape)})
