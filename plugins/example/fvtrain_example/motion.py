"""A loss on the student's sample."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

import fvtrain
from fvtrain import Batch, hookimpl
from fvtrain_plugins.api import SAMPLE


class Motion:
    """Penalises samples whose frames change less than `target`, as distilled models tend to."""

    needs = (SAMPLE,)

    class Options(fvtrain.Options):
        weight: NonNegativeFloat = 0.1
        """The term's weight."""
        target: PositiveFloat = 1.0
        """The mean squared change between latent frames below which the penalty applies."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        motion = batch.sample.diff(dim=2).square().mean((1, 2, 3, 4))
        batch.metrics["motion"] = motion.mean()
        return {"motion_loss": self.options.weight * (self.options.target - motion).relu().mean()}
