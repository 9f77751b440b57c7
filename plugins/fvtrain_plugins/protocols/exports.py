"""What `fvtrain export` hands to the family and to the other plugins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from fvtrain import Hook, Role, Run, UsageError
from fvtrain.tensors.lazy import LazyTensor


@dataclass
class Export:
    folder: Path
    # The weights to write, for each of the student's experts, the high-noise one first.
    students: dict[Role, dict[str, Tensor]]
    keeps_adapters: bool  # --adapter: they lie in files of their own, and not in `students`
    model_pt: bool | None  # --model-pt, or --no-model-pt
    # "student", "student_ema" or "critic" with any adapter merged in, or None if there is none.
    whole_model: Callable[[str], dict[str, Tensor] | None]
    # For each role that has a file of its own in `folder`, the file's name. Plugins add theirs.
    files: dict[str, str] = field(default_factory=dict)
    dtype: torch.dtype | None = None  # --dtype. The models above have it; use `as_type` for others
    # Tells the user, and the model card, what the export cannot express.
    say: Callable[[str], None] = print
    # Whether it was trained for its timesteps. If not, any scheduler and step count will do.
    is_distilled: bool = True
    # `Clients.scheduler`, if the family has one.
    scheduler: dict[str, Any] | None = None


@dataclass(frozen=True)
class Clients:
    """How other programs run a model. Its card is made from this."""

    pipeline: str | None = "DiffusionPipeline"  # diffusers' class. None: no pipeline runs it
    # Arguments of FlowMatchEulerDiscreteScheduler under which that pipeline visits the timesteps.
    # With None it is given a subclass that lists them.
    scheduler: dict[str, Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # further ones of the pipeline's call
    single_file: str | None = None  # the class whose `from_single_file` reads a ComfyUI file
    # The header's entries by which ComfyUI runs it chunk by chunk. None: it cannot.
    causal_header: dict[str, str] | None = None


def as_type(
    tensors: Mapping[str, Tensor], dtype: torch.dtype | None, source: str = "the model"
) -> dict[str, Tensor]:
    """Each is converted when it is used, and refused unless finite. None keeps their own types."""

    def converted(name: str, rows: slice | EllipsisType) -> Tensor:
        stored = tensors[name][rows]
        values = stored.to(dtype or stored.dtype)
        if _is_finite(values):
            return values
        if not _is_finite(stored):
            raise UsageError(
                f"{name} of {source} holds NaN or infinity, so it is not exported; "
                "use an earlier checkpoint, or other weights"
            )
        kind = str(dtype).removeprefix("torch.")
        wider = "bfloat16" if dtype == torch.float16 else "float32"
        raise UsageError(f"{name} has values beyond {kind}'s range; use {wider}")

    return {
        name: LazyTensor(tensor.shape, dtype or tensor.dtype, partial(converted, name))
        if tensor.is_floating_point()
        else tensor
        for name, tensor in tensors.items()
    }


def _is_finite(values: Tensor) -> bool:
    # PyTorch has no isfinite for most 8-bit types.
    return bool((values.float() if values.itemsize == 1 else values).isfinite().all())


@Hook
def on_export(run: Run, export: Export) -> dict[str, Any] | None:
    """Add files. Return the keys of this plugin's own table that differ in the export."""
