"""What is kept of each video for its scores: a few kilobytes, in temporary files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from fvtrain_plugins.api import FrameFeatures, PromptFeatures
from fvtrain_plugins.sampling.spill import Spill

MOTION_SIDE = 32  # pixels. Frames are averaged down to that, so that grain is not taken for motion
PROMPTS_AT_ONCE = 64

# A row for each video, by name.
Measures = dict[str, Tensor]


@dataclass
class Measurer:
    appearance: FrameFeatures
    language: PromptFeatures | None
    frames: int
    device: torch.device

    def fingerprint(self) -> str:
        """Call it on all ranks."""
        language = self.language.fingerprint() if self.language else None
        return f"{self.appearance.fingerprint()} {language} {self.frames}"

    @torch.no_grad()
    def measure(self, videos: Tensor) -> Measures:
        """`videos` are [B, 3, F, H, W] in [-1, 1]."""
        length = videos.shape[2]
        taken = torch.linspace(0, length - 1, min(length, self.frames)).round().long()
        rows = [self._of_one(video[:, taken].transpose(0, 1)) for video in videos]
        return {name: torch.stack([row[name] for row in rows]).float().cpu() for name in rows[0]}

    def _of_one(self, frames: Tensor) -> dict[str, Tensor]:
        frames = frames.to(self.device).float().clamp(-1, 1)
        height, width = (min(side, MOTION_SIDE) for side in frames.shape[2:])
        small = adaptive_avg_pool2d((frames + 1) / 2, (height, width))
        row = {
            "appearance": self.appearance.of_frames(frames),
            "motion": small.diff(dim=0).abs().mean(),
        }
        if self.language:
            # Its product with a prompt's unit feature is the mean cosine over the frames.
            row["language"] = normalize(self.language.of_frames(frames), dim=1).mean(0)
        return row

    @torch.no_grad()
    def of_prompts(self, prompts: Sequence[str]) -> Tensor | None:
        """[prompts, width], of unit length."""
        if self.language is None:
            return None
        parts = [
            self.language.of_prompts(prompts[first : first + PROMPTS_AT_ONCE]).float().cpu()
            for first in range(0, len(prompts), PROMPTS_AT_ONCE)
        ]
        return normalize(torch.cat(parts), dim=1)


class Measured:
    """The measures of a set of videos, in the order in which they are added."""

    def __init__(self) -> None:
        self._columns: defaultdict[str, Spill] = defaultdict(Spill)
        self._prompts: list[int] = []

    def add(self, measures: Measures, prompts: Iterable[int]) -> None:
        changes = measures["appearance"].diff(dim=1)
        for name, rows in (measures | {"changes": changes}).items():
            self._columns[name][len(self._prompts)] = rows
        self._prompts += prompts

    @property
    def prompts(self) -> Tensor:
        """The number of each video's prompt."""
        return torch.tensor(self._prompts)

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name].joined()
