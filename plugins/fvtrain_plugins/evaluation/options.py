"""The arguments of `evaluate_source`, checked without importing torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.data.digests import file_sha256

JUDGED_SAMPLES = 960  # by default, for each schedule
SEEDS = 4  # by default, for each prompt that is scored by features
RECORDED = ("source", "raw", "prompts", "clips", "limit", "against", "samples", "seed")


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
    # Overrides that only let the model open, and so stay out of the record of how it was scored.
    unrecorded: Sequence[str] = ()

    def __post_init__(self) -> None:
        if (self.limit or self.against) and not (self.prompts or self.clips):
            raise UsageError("--limit and --against go with --prompts or --clips")
        if self.ignore_images and not self.prompts:
            raise UsageError("--ignore-images goes with --prompts")

    @property
    def by_features(self) -> bool:
        return bool(self.prompts or self.clips)

    def all_overrides(self) -> list[str]:
        overrides = [*self.unrecorded, *self.overrides]
        if self.clips:
            clips = json.dumps(str(self.clips), ensure_ascii=False)
            overrides.append(f"plugins.scores.clips={clips}")
        return overrides

    def for_record(self) -> dict[str, Any]:
        """What a record of scores says about how they were made."""
        recorded = {name: getattr(self, name) for name in RECORDED} | {"set": list(self.overrides)}
        recorded["schedules"] = list(dict.fromkeys(self.schedules))
        if self.prompts and self.prompts.expanduser().is_file():
            recorded["prompts_sha256"] = file_sha256(self.prompts.expanduser())
        return recorded | {
            name: getattr(self, name) for name in ("frames", "ignore_images") if getattr(self, name)
        }
