"""What `fvtrain export` hands to the family and to the other plugins."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain import Hook, Role, Run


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


@Hook
def on_export(run: Run, export: Export) -> dict[str, Any] | None:
    """Add files. Return the keys of this plugin's own table that differ in the export."""
