"""HorizonFlow's layout correction, which it calls Semantic Commitment (arXiv 2611.29431)."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from fvtrain import Batch, Options, Run, hookimpl
from fvtrain_plugins.api import (
    DMD,
    ROLLOUT,
    dmd_direction,
    flow,
    new_frames,
    sampler_of,
    teacher_of,
)


class LayoutCorrection:
    """Stops a late step from moving objects away from where the teacher would put them."""

    needs = (DMD, ROLLOUT)

    class Options(Options):
        below: Annotated[float, Field(gt=0, le=1000)] = 900.0
        """Only steps below this timestep are corrected. Each takes a guided pass of the teacher."""
        grid: tuple[PositiveInt, PositiveInt] = (12, 13)
        """The rows and columns of cells over which the difference from the teacher is averaged."""
        limit: PositiveFloat = 0.5
        """The correction's largest norm, as a share of that of DMD's gradient."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def configure(self, run: Run) -> None:
        run.get(ROLLOUT).keep_exit_input(".".join(run.key_of(self)))

    @hookimpl
    def check(self, run: Run) -> None:
        if not run.get(ROLLOUT).has_grid:
            if teacher_of(run).boundary is not None:
                problem = "with random timesteps needs a teacher of one network"
                raise run.recipe.error(run.key_of(self), problem)
        elif sampler_of(run).timesteps[-1] >= self.options.below:
            raise run.recipe.error(
                run.key_of(self, "below"), "is above none of the sampler's steps"
            )

    @dmd_direction.impl
    def correct(
        self, run: Run, batch: Batch, direction: Tensor, sample: Tensor, normaliser: Tensor
    ) -> Tensor | None:
        rollout, options = run.get(ROLLOUT), self.options
        step = rollout.exit_step(batch)
        on_grid = sampler_of(run).timesteps[step]
        # Random timesteps differ by rank, and all ranks must run the teacher together.
        if step == 0 or (rollout.has_grid and on_grid >= options.below):
            return None
        noisy, timesteps = rollout.exit_input(batch)
        velocity = run.get(DMD).teacher_velocity(batch, noisy, timesteps, on_grid)
        shift = (sample - new_frames(batch, flow.to_x0(noisy, velocity, timesteps))).mean(2)
        sides = shift.shape[2:]
        cells = adaptive_avg_pool2d(
            shift, (min(options.grid[0], sides[0]), min(options.grid[1], sides[1]))
        )
        correction = interpolate(cells, sides)[:, :, None].expand_as(sample) / normaliser
        scale = (options.limit * _norm(direction) / _norm(correction).clamp(min=1e-12)).clamp(max=1)
        return direction + correction * scale * (timesteps < options.below).view_as(scale)


def _norm(videos: Tensor) -> Tensor:
    norms: Tensor = vector_norm(videos, dim=(1, 2, 3, 4), keepdim=True)
    return norms
