"""The arguments of `preprocess`, checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fvtrain import UsageError

DEFAULT_FAMILY = "wan"


@dataclass(frozen=True, kw_only=True)
class PreprocessOptions:
    """The flags of `fvtrain preprocess`, whose help describes each."""

    input: Path
    output: Path
    model: str | None = None
    recipe: str | None = None
    family: str | None = None
    frames: int | None = None
    height: int | None = None
    width: int | None = None
    fps: float | None = None
    buckets: bool = False
    crop: bool = False
    lengths: Sequence[int] = ()
    samples_per_clip: int = 1
    first_frames: bool = False
    text_only: bool = False
    masks: Literal["files", "alpha", "none"] = "files"
    trigger: str | None = None
    update: bool = False
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.recipe):
            raise UsageError("give either --model or --recipe")
        if self.fps is not None and not 0 < self.fps <= 1000:
            raise UsageError(f"--fps must be above 0 and at most 1000, not {self.fps}")
        if self.trigger is not None and not self.trigger.strip():
            raise UsageError("--trigger needs a word")
        if self.masks == "alpha" and (self.first_frames or self.text_only):
            raise UsageError("--masks is for whole clips, so no --first-frames or --text-only")
        if self.family and self.recipe:
            raise UsageError("--family goes with --model; a recipe selects its own")
        if self.lengths and (self.frames or not self.buckets):
            raise UsageError("--lengths goes with --buckets, and in place of --frames")
        if self.first_frames and (self.lengths or self.samples_per_clip > 1):
            raise UsageError(
                "--first-frames takes one frame, so no --lengths or --samples-per-clip"
            )
