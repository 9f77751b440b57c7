"""The options of the `rollout` plugin."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fvtrain import Options
from fvtrain_plugins.api import flow

Weight = Annotated[int, Field(ge=0, le=1000)]


class RolloutOptions(Options):
    start: Literal["noise", "data", "carried"] = "noise"
    """Where a rollout starts. `data` noises a real video and takes only the exit step. `carried`
    takes the exits in turn, and goes on from the last update's state."""
    random_shift: flow.Shift | None = None
    """Give each sample random timesteps, drawn with this shift, and take the exits in turn.
    Unset: the sampler's timesteps."""
    exit_step: NonNegativeInt | None = None
    """Always exit at this step, counted from 0. Unset: drawn for each update."""
    exit_weights: list[Weight] | None = None
    """How often each step is drawn as the exit, relative to the others. Unset: equally."""
    other_exits: dict[str, Weight] = {}
    """Other schedules that are drawn as exits too, with their weights, as in `{F--F = 1}`."""
    history_gradient: bool = False
    """Let gradient reach earlier chunks through their keys and values, as Self-Forcing does."""
    batch_critic: bool = False
    """Make all of a step's critic rollouts in one batch: fewer calls, more memory."""
    batch_critic_limit: PositiveInt | None = None
    """The most critic updates whose rollouts `batch_critic` joins, if all would not fit."""
    reuse: PositiveInt = 1
    """Critic updates that share one rollout and its prompts. Above 1, results change."""
