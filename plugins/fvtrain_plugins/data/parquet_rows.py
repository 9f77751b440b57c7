"""Which columns make each field of a sample, whether they fit the model, and how they are read."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.data.bucket_order import BucketRule
from fvtrain_plugins.data.columns import tensor_columns, unpack
from fvtrain_plugins.data.parquet_store import record_of
from fvtrain_plugins.data.prompts import padded
from fvtrain_plugins.model.services import SAMPLER, sampler_of
from fvtrain_plugins.protocols.abilities import TakesAnySize
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.data import LOSS_MASK, controlled_shape, family_fields
from fvtrain_plugins.protocols.family import Shape, family_of, pixel_size
from fvtrain_plugins.protocols.images import FIRST_FRAME, image_fields, images_of

TENSORS = {
    "text": ("text_embedding",),
    "latents": ("vae_latent",),
    "trajectory": ("trajectory_latents", "trajectory_timesteps"),
    LOSS_MASK: (LOSS_MASK,),
}
VIDEO_TENSORS = ("vae_latent", "trajectory_latents", FIRST_FRAME)


class RowFormat:
    """The rows of a dataset that has the tensors `stored`."""

    def __init__(self, run: Run, stored: Collection[str], has_buckets: bool) -> None:
        self.run, self.family, self.has_buckets = run, family_of(run), has_buckets
        self.stored = stored
        self.declared = {field.name: tuple(field.shape) for field in family_fields(run)}
        self.images = image_fields(run)
        images = images_of(run)
        self.replaces = bool(self.images and images and images.replaces)
        self.has_last_frame = bool(images and images.count == 2)
        self.controls = {control.name: control for control in Control.all_of(run)}
        further = (*self.declared, *self.images, *self.controls)
        self.tensors = TENSORS | {name: (name,) for name in further}
        if self.replaces and "vae_latent" in stored:
            self.tensors[FIRST_FRAME] = TENSORS["latents"]

    def to_read(self, fields: Collection[str]) -> tuple[list[str], list[str]]:
        """Return those of `fields` that are to be read, and the columns that hold them."""
        # A teacher makes trajectories, and masks are optional. Nothing stands in for the rest.
        absent = [x for x in ("trajectory", LOSS_MASK) if self.tensors[x][0] not in self.stored]
        wanted = [name for name in self.tensors if name in fields and name not in absent]
        tensors = dict.fromkeys(tensor for name in wanted for tensor in self.tensors[name])
        columns = ["caption", *(column for tensor in tensors for column in tensor_columns(tensor))]
        if (rule := self.bucket_rule()) and rule.column not in columns:
            columns.append(rule.column)
        return wanted, columns

    def check_file(self, file: Any, path: Path, fields: Collection[str]) -> int:
        """Refuse a file that cannot make `fields`. Return its longest image field's frames."""
        wanted, columns = self.to_read({*fields} - {LOSS_MASK})
        record, images = record_of(file, path), images_of(self.run)
        if missing := [name for name in columns if name not in file.schema_arrow.names]:
            is_image = missing[0].removesuffix("_bytes") in self.images
            advice = "; preprocess it with this recipe's model and images" if is_image else ""
            if missing[0].removesuffix("_bytes") in self.controls:
                advice = "; preprocess it with --recipe and this recipe"
            raise UsageError(f"{path} has no column {', '.join(missing)}{advice}")
        if images and not images.replaces and record.get("images", 1) != images.count:
            raise UsageError(
                f"{path} was made with {record.get('images', 1)} images for each video, but the "
                f"recipe's model has {images.count}; see its option `images`"
            )
        for name, stored in record.get("controls", {}).items():
            if name in wanted and stored != (taken := list(self.controls[name].columns or ())):
                raise UsageError(f"{path} has the {name} {stored}, but the model takes {taken}")
        names, longest = [f"{self.tensors[name][0]}_shape" for name in wanted], 0
        table = file.read(columns=list(dict.fromkeys(names)), use_threads=False)
        for field, name in zip(wanted, names, strict=True):
            for shape in {tuple(shape or ()) for shape in table[name].to_pylist()}:
                if problem := self._mismatch(field, shape):
                    raise UsageError(f"{path}: {problem}")
                if field == FIRST_FRAME:
                    longest = max(longest, shape[-3])
        return longest

    def bucket_rule(self) -> BucketRule | None:
        """Return None if every sample has the recipe's shape."""
        sized = [name for name in VIDEO_TENSORS if name in self.stored]
        if not self.has_buckets or not sized:
            return None
        channels, frames, _, _ = self.family.latent_shape
        # An image that only replaces the first frame, or is not used, says nothing of the length.
        has_length = sized[0] != FIRST_FRAME or bool(self.images and not self.replaces)

        def bucket_of(shape: Sequence[int]) -> Shape:
            return channels, min(shape[-3], frames) if has_length else frames, shape[-2], shape[-1]

        return BucketRule(f"{sized[0]}_shape", bucket_of)

    def read(self, row: dict[str, Any], fields: Collection[str], shape: Shape) -> dict[str, Tensor]:
        """Read `fields`. A still is given no first frame, as nothing would be left to make."""
        is_still = self.replaces and shape[1] == 1
        return {
            field: self._field(row, field, shape)
            for field in fields
            if not (is_still and field == FIRST_FRAME)
        }

    def _field(self, row: dict[str, Any], field: str, shape: Shape) -> Tensor:
        if field == LOSS_MASK:
            return _loss_mask(row, shape)
        codec, names = self.family.codec, self.tensors[field]
        tensor, *labels = (unpack(*(row[key] for key in tensor_columns(n))) for n in names)
        if field == "text":
            return padded(tensor.flatten(0, -2), codec.text_shape[0])
        if field == "trajectory":
            states, timesteps = tensor.flatten(0, -5)[:, :, : shape[1]], labels[0].flatten()
            return _states_at(states, timesteps.tolist(), sampler_of(self.run).timesteps)
        if field in self.controls:
            wanted = self.controls[field].shape(controlled_shape(self.run, shape), codec.stride[0])
            if tensor[:, : wanted[1]].shape != wanted:
                raise ValueError(f"{field} is {list(tensor.shape)}, but must be {list(wanted)}")
            return tensor[:, : wanted[1]]
        if field in self.declared or names[0] not in VIDEO_TENSORS:
            return tensor.view(self.images.get(field, tensor.shape))
        # The VAE is causal, so the first frames of latents are those of a shorter video.
        frames = 1 if self.replaces and field == FIRST_FRAME else shape[1]
        tensor = tensor.flatten(0, -4)[:, :frames]
        if tensor.shape[1:] != (frames, *shape[2:]):
            raise ValueError(f"{names[0]} is {list(tensor.shape)} in a video of {list(shape)}")
        return codec.normalise(tensor[None].float())[0] if names == TENSORS["latents"] else tensor

    def _mismatch(self, field: str, shape: tuple[int, ...]) -> str | None:
        """Return why a stored tensor of that shape cannot make the field, or None."""
        if field == "text":
            width = self.family.codec.text_shape[1]
            if len(shape) < 2 or shape[-1] != width:
                subject = f"text embeddings of shape {list(shape)}"
                return f"{subject} do not have the model's width, {width}"
            return None
        if field in self.controls:
            covered = controlled_shape(self.run)
            channels, frames, *_ = self.controls[field].shape(covered, self.family.codec.stride[0])
            if len(shape) != 4 or shape[0] != channels:
                return f"{field} has the shape {list(shape)}, but must have {channels} channels"
            if shape[1] < frames and not self.has_buckets:
                return f"{field} covers {shape[1]} latent frames, but the recipe needs {frames}"
            return None
        if field in self.declared or self.tensors[field][0] not in VIDEO_TENSORS:
            expected = (self.declared | self.images)[field]
            if shape != expected and not (field in self.images and shape == (1, *expected)):
                return f"{field} has the shape {list(shape)}, but the model takes {list(expected)}"
            return None
        return self._latents_mismatch(field, shape)

    def _latents_mismatch(self, field: str, shape: tuple[int, ...]) -> str | None:
        channels, frames, height, width = self.family.latent_shape
        if len(shape) < 4 or shape[-4] != channels:
            subject = f"latents of shape {list(shape)}"
            return f"{subject} are from another VAE: this one has {channels} channels"
        if self.has_last_frame and shape[-3] > frames:
            return f"latents of {shape[-3]} frames would lose their last; the recipe has {frames}"
        if self.has_buckets:
            return None
        advice = ". To train each at its own size, set plugins.parquet.buckets"
        if shape[-3] < frames and not (self.replaces and field == FIRST_FRAME):
            return f"latents of {shape[-3]} frames are too short; the recipe needs {frames}{advice}"
        if shape[-2:] != (height, width):
            problem = f"the recipe's height and width need {height}×{width}"
            return f"latents are {shape[-2]}×{shape[-1]}, but {problem}{advice}"
        return None

    def bucket_mismatch(self, bucket: Shape) -> str | None:
        frames, sampler = bucket[1], self.run.find(SAMPLER)
        if sampler and sampler.causal and frames % sampler.causal.chunk_frames:
            return (
                f"chunks of {sampler.causal.chunk_frames} do not divide videos of {frames} latent "
                "frames. A causal student needs other --lengths, and no stills"
            )
        if bucket[2:] == self.family.latent_shape[2:]:
            return None
        _, height, width = pixel_size(self.family.codec, bucket)
        subject = f"there are videos of {height}×{width}"
        multiple = self.family.side_multiple if isinstance(self.family, TakesAnySize) else None
        if multiple is None:
            return f"{subject}, and this model takes only the recipe's size"
        if height % multiple or width % multiple:
            return f"{subject}, but this model's sides are multiples of {multiple}"
        return None


def _loss_mask(row: dict[str, Any], shape: Shape) -> Tensor:
    """A file without masks may be trained on beside one that has them."""
    stored = [row.get(column) for column in tensor_columns(LOSS_MASK)]
    mask = unpack(*stored)[:, : shape[1]] if stored[0] else torch.ones(1, *shape[1:])  # type: ignore[arg-type]
    if mask.shape != (1, *shape[1:]):
        raise ValueError(f"{LOSS_MASK} is {list(mask.shape)} in a video of {list(shape)}")
    return mask


def _states_at(stored: Tensor, labels: list[float], timesteps: list[float]) -> Tensor:
    """Return the state at each of `timesteps`, then the end, from a FastVideo ODE trajectory.

    Entry i of `stored` is the state after step i, labelled with the timestep before that step,
    so the state at label i is entry i − 1. The starting noise is not stored at all: it is
    extrapolated back from the first two entries, across one of the teacher's small steps.
    """
    if len(labels) != len(stored) or len(labels) < 3:
        raise ValueError(f"a trajectory has {len(stored)} states and {len(labels)} timesteps")
    states = []
    for timestep in timesteps:
        index = min(range(len(labels)), key=lambda i: abs(labels[i] - timestep))
        if abs(labels[index] - timestep) >= 1:  # labels may be cut to whole numbers
            raise ValueError(
                f"the trajectory misses the student's timestep {timestep:g} (its nearest is "
                f"{labels[index]:g}); match plugins.sampler.steps and shift to it"
            )
        if index:
            states.append(stored[index - 1])
        else:
            back = (labels[0] - labels[1]) / (labels[1] - labels[2])
            states.append(stored[0] + back * (stored[0] - stored[1]))
    return torch.stack([*states, stored[-1]])
