"""PDMD (arXiv 2609.35768)."""

from torch import Tensor

from fvtrain_plugins.api import DMD, dmd_direction


class Pdmd:
    """Removes from DMD's direction its part along the critic's error."""

    needs = (DMD,)

    @dmd_direction.impl
    def project(self, direction: Tensor, sample: Tensor, fake: Tensor) -> Tensor:
        error = sample - fake
        along = (direction * error).sum((1, 2, 3, 4), keepdim=True)
        length = error.square().sum((1, 2, 3, 4), keepdim=True)
        return direction - error * along / (length + 1e-8)
