"""Schedules, such as `FPPP`, `F--F` and `FFFF/FPPP`: which network takes each step of a chunk."""

import re
from typing import NamedTuple

from fvtrain import UsageError

SKIP = "-"


class Schedule(NamedTuple):
    """A letter for each timestep: F runs the denoiser, P the Predictor, and `-` skips it.

    Fewer letters than timesteps stop early, with that step's x0.
    """

    first: str  # the first chunk's steps
    later: str  # the steps of all later chunks

    @staticmethod
    def parse(text: str, steps: int) -> "Schedule":
        """`steps` is how many timesteps the model has."""
        parts = text.split("/")
        if len(parts) > 2 or not all(
            re.fullmatch("F[FP-]*", part) and len(part) <= steps for part in parts
        ):
            raise UsageError(
                f"the schedule '{text}' must be F, then F or P, for at most the model's {steps} "
                "steps. A - skips a step, and FFFF/FPPP gives the first chunk steps of its own"
            )
        return Schedule(parts[0].rstrip(SKIP), parts[-1].rstrip(SKIP))

    def __str__(self) -> str:
        return self.first if self.first == self.later else f"{self.first}/{self.later}"

    @property
    def steps(self) -> list[int]:
        """The indices of the steps that any chunk takes."""
        return sorted({index for part in self for index in taken(part)})

    @property
    def predicts(self) -> bool:
        return any("P" in part for part in self)

    @property
    def ends_in_prediction(self) -> bool:
        """Whether the Predictor gives some chunk its result, and so would get gradient."""
        return any(part.endswith("P") for part in self)

    def until(self, step: int) -> "Schedule":
        """Return the schedule cut off after `step`."""
        return Schedule(*(part[: step + 1].rstrip(SKIP) for part in self))


def taken(part: str) -> list[int]:
    """The steps that one chunk does not skip."""
    return [index for index, letter in enumerate(part) if letter != SKIP]


def file_label(schedule: str) -> str:
    """Spell a schedule for a file or metric name, in which a slash would begin a folder."""
    return schedule.replace("/", "+")
