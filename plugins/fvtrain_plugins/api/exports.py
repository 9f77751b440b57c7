"""What `fvtrain export` hands to the family and to the other plugins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from fvtrain import Hook, LazyTensor, Role, Run, UsageError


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


def as_type(tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Each is converted when it is used. None keeps their own types."""

    def converted(name: str, rows: slice | EllipsisType) -> Tensor:
        values = tensors[name][rows].to(dtype)
        if dtype == torch.float16 and values.isinf().any():
            raise UsageError(f"{name} has values beyond float16's range; use bfloat16")
        return values

    return {
        name: LazyTensor(tensor.shape, dtype, partial(converted, name))
        if dtype and tensor.is_floating_point()
        else tensor
        for name, tensor in tensors.items()
    }


@Hook
def on_export(run: Run, export: Export) -> dict[str, Any] | None:
    """Add files. Return the keys of this plugin's own table that differ in the export."""
