"""The arguments of `evaluate_source`, checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fvtrain import UsageError

JUDGED_SAMPLES = 960  # by default, for each schedule
SEEDS = 4  # by default, for each prompt that is scored by features


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The flags of `fvtrain eval`, whose help describes each."""

    source: str
    prompts: Path | None = None
    clips: Path | None = None
    ignore_images: bool = False
    limit: int | None = None
    schedules: Sequence[str] = ()
    against: str | None = None
    samples: int | None = None
    frames: int | None = None
    seed: int = 0
    json: bool = False
    output: Path | None = None
    raw: bool = False
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        if (self.limit or self.against) and not (self.prompts or self.clips):
            raise UsageError("--limit and --against go with --prompts or --clips")
        if self.ignore_images and not self.prompts:
            raise UsageError("--ignore-images goes with --prompts")
