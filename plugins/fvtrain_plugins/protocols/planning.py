"""What a plugin may tell `plan`, which runs the real step on fake tensors, and `doctor`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol, runtime_checkable

from fvtrain import Hook, Run, Service
from fvtrain_plugins.protocols.family import Shape


class DryRun(Protocol):
    depths: Mapping[int, int]  # a model's number of blocks, to the number that is run


DRY_RUN = Service[DryRun]("sketch")


def is_dry(run: Run) -> bool:
    """Then tensors have no values, and no weights or data need be there."""
    return run.find(DRY_RUN) is not None


@runtime_checkable
class EncodesPrompts(Protocol):
    """A data source that runs the text encoder."""

    @property
    def keeps_text_encoder(self) -> bool:
        """Whether it stays loaded during the steps."""


@runtime_checkable
class CachesText(Protocol):
    """A data source that may keep encoded prompts in host memory."""

    def cache_bytes(self, run: Run) -> float:
        """On one rank, over the whole of `run`. Its file need not be at hand."""


@runtime_checkable
class HasBuckets(Protocol):
    """A data source whose videos need not have the recipe's size."""

    def largest_bucket(self) -> Shape | None:
        """The latents with the most cells. None if all have the recipe's size, or none is there."""


class Price(IntEnum):
    """What a remedy costs in time, from least to most."""

    MORE_CALLS = 1
    SLOWER_START = 2
    SMALLER_BATCHES = 3
    MORE_GATHERS = 4
    WIDER_GATHERS = 5
    RECOMPUTED_BLOCKS = 6
    SPLIT_SEQUENCES = 7
    RECOMPUTED_ATTENTION = 8
    HOST_TRAFFIC = 9


@dataclass(frozen=True)
class Remedy:
    """Keys of the plugin's own table that save memory, and leave the results as they are."""

    price: Price
    options: dict[str, Any]


@Hook
def memory_remedies(run: Run) -> list[Remedy] | None:
    """What to suggest for a recipe that does not fit. `run` is configured, but not checked."""


@Hook
def dry_run_options(run: Run) -> dict[str, Any] | None:
    """The keys of this plugin's own table that must differ with few blocks, no files or no GPU."""


@Hook
def trial_options(run: Run) -> dict[str, Any] | None:
    """The keys of this plugin's own table that differ in the four steps of `doctor RECIPE`.

    An observer takes part in those only if it answers, so that no tracker gets a stray run.
    """
