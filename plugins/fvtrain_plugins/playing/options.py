"""The arguments of `play`, checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from fvtrain import UsageError
from fvtrain_plugins.sampling.options import check_prompt


@dataclass(frozen=True, kw_only=True)
class PlayOptions:
    """The flags of `fvtrain play`, whose help describes each."""

    source: str
    prompt: str | None = None
    image: str | None = None
    schedule: str | None = None
    decoder: str | None = None
    fps: float | None = None
    seed: int = 0
    port: int = 0
    raw: bool = False
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps <= 1000:
            raise UsageError(f"--fps must be above 0 and at most 1000, not {self.fps}")
        if not 0 <= self.port < 2**16:
            raise UsageError(f"--port must be from 0 to 65535, not {self.port}")
        if self.prompt is not None:
            check_prompt(self.prompt)
