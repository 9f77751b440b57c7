"""Image-to-video: how a family's videos start from an image, and may end in another."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from fvtrain.plugins.host import RunView
from fvtrain_plugins.protocols.condition import Condition
from fvtrain_plugins.protocols.family import Shape, family_of

FIRST_FRAME = "first_frame_latent"  # normalised latents [C, F, H, W], under FastVideo's name


class ImageInput(Protocol):
    """How a model takes images. A count is 0 for none, 1 for the first frame, 2 with the last."""

    @property
    def counts(self) -> Collection[int]:
        """The image counts that the model accepts."""

    @property
    def count(self) -> int:
        """The recipe's images per sample. With 0, a prompt may still come with images."""

    @property
    def replaces(self) -> bool:
        """Whether its one field, `FIRST_FRAME`, is simply the video's first latent frame."""

    @property
    def encoder_size(self) -> float:
        """The bytes of the networks that `encode` loads, for `plan`."""

    def shapes(self, shape: Shape, count: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of `encode`'s fields, for one video whose latents have `shape`."""

    def encode(self, images: Tensor, frames: int) -> dict[str, Tensor]:
        """Encode pixels [3, count, H, W] as the fields of a sample with `frames` latent frames."""

    def release(self) -> None:
        """Free what only `encode` needs, until it is needed again."""

    def added_to(self, condition: Condition, data: Mapping[str, Any]) -> Condition:
        """Return `condition` with the images of a batch, whose encoded fields are in `data`."""


@runtime_checkable
class TakesImages(Protocol):
    @property
    def images(self) -> ImageInput | None:
        """None if this model makes videos from text alone."""


def images_of(run: RunView) -> ImageInput | None:
    family = family_of(run)
    return family.images if isinstance(family, TakesImages) else None


def image_fields(run: RunView) -> dict[str, tuple[int, ...]]:
    """The image fields that every sample has, with their shapes at the recipe's video size."""
    images = images_of(run)
    if images is None or not images.count:
        return {}
    return images.shapes(family_of(run).latent_shape, images.count)
