"""A change to DMD's gradient."""

from torch import Tensor

import fvtrain
from fvtrain import Batch, Run
from fvtrain_plugins.api import DMD, dmd_direction


class GuidanceInterval:
    """Guides the teacher only between two timesteps (Kynkäänniemi et al., arXiv 2404.07724)."""

    needs = (DMD,)

    class Options(fvtrain.Options):
        timesteps: tuple[float, float] = (300, 900)
        """The lowest and the highest timestep at which a sample is scored with guidance."""

    def __init__(self, options: Options) -> None:
        self.low, self.high = options.timesteps

    @dmd_direction.impl
    def unguide(
        self,
        run: Run,
        batch: Batch,
        direction: Tensor,
        real: Tensor,
        unguided: Tensor,
        normaliser: Tensor,
    ) -> Tensor:
        timesteps = run.get(DMD).noising(batch).timesteps.view(-1, 1, 1, 1, 1)
        is_outside = (timesteps < self.low) | (timesteps > self.high)
        # An addition to `direction` keeps what earlier plugins did to it.
        return direction + is_outside * (real - unguided) / normaliser
