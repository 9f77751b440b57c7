"""The controls of a stream that are set as it goes, and hold until they are set again."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.data.control_prompts import control_named
from fvtrain_plugins.data.control_tables import as_table
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.family import family_of


class HeldControls:
    """All of the run's controls but the `given` ones. Every video of the batch has the same."""

    def __init__(self, run: Run, given: Collection[str], batch: int, chunk_frames: int) -> None:
        self.run, self.batch, self.chunk_frames = run, batch, chunk_frames
        self.controls = [control for control in Control.all_of(run) if control.name not in given]
        self._next: dict[str, Tensor] = {}  # a row for each latent frame of the next chunk
        self._first_rows: dict[str, Tensor] = {}
        self._chunks: dict[int, dict[str, Tensor]] = {}  # by first frame
        for control in self.controls:
            if control.rest is None:
                raise UsageError(f"this model needs its {control.name}, and here there is none")
            self.set(control.name, control.rest)

    def set(self, name: str, rows: Any) -> None:
        control = control_named(self.run, name)
        if control not in self.controls:
            raise UsageError(f"this stream was given its {name} for the whole video")
        if isinstance(rows, Mapping):
            rows = _columns_at_rest(control) | dict(rows)
        elif hasattr(rows, "__len__") and len(rows) and not getattr(rows[0], "ndim", 0):
            rows = rows if isinstance(rows[0], list | tuple) else [list(rows)]
        table = as_table(control, rows, f"the given {name}")
        if len(table) not in (1, self.chunk_frames):
            raise UsageError(
                f"the given {name} has {len(table)} rows; give one, or one for each of a chunk's "
                f"{self.chunk_frames} latent frames"
            )
        self._next[name] = table.expand(self.chunk_frames, -1).clone()

    def __call__(self, first: int) -> dict[str, Tensor]:
        """Return the values of the chunk at that frame: an earlier one, or else the next."""
        if first not in self._chunks:
            self._chunks[first] = {c.name: self._take(c, first) for c in self.controls}
        return self._chunks[first]

    def keep_only(self, firsts: Collection[int]) -> None:
        self._chunks = {first: self._chunks[first] for first in firsts}

    def _take(self, control: Control, first: int) -> Tensor:
        rows, stride = self._next[control.name], family_of(self.run).codec.stride[0]
        self._next[control.name] = rows[-1:].expand_as(rows)
        # As a video of the first frame and this chunk, since `prepare` may refer to that frame.
        start = self._first_rows.setdefault(control.name, rows[:1])
        frames = rows.repeat_interleave(stride, 0)
        table = torch.cat([frames, start] if control.is_action else [start, frames])
        values = control.for_latents(table, stride)[:, 1:]
        if control.is_action and first == 0:
            values[:, 0] = 0
        return values.to(self.run.device, non_blocking=True).expand(self.batch, -1, -1, -1, -1)


def _columns_at_rest(control: Control) -> dict[str, Tensor]:
    shapes = control.columns or {}
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    parts = torch.tensor(control.rest, dtype=torch.float64).split(sizes)
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
