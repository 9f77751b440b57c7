"""What a model family and its codec provide. Methods know models only through these."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar, cast

from torch import Tensor
from typing_extensions import get_protocol_members

from fvtrain import Blueprint, Role, Run, Service, UsageError
from fvtrain.plugins.host import RunView

MAX_CLIP_FRAMES = 10_001  # of a video whose frames all attend to each other
MAX_LATENT_CELLS = 2**24  # frames × height × width of the latents; 81 frames of 720p have 302,400

Shape = tuple[int, int, int, int]  # of one sample's latents: C, F, H, W
Ability = TypeVar("Ability")


class Codec(Protocol):
    """Text to embeddings, and pixels to latents and back."""

    channels: int
    stride: tuple[int, int, int]  # pixels to a latent: frames, rows and columns
    text_shape: tuple[int, int]
    fps: float
    negative_prompt: str

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """[B, *text_shape], padded with zeros."""

    def release_text_encoder(self) -> None:
        """Free the encoder's memory until it is needed again."""

    def encode(self, videos: Tensor) -> Tensor:
        """Pixels [B, 3, F, H, W] in [-1, 1] to raw latents, as datasets store them."""

    def normalise(self, latents: Tensor) -> Tensor:
        """Raw latents to the normalised ones that denoisers see."""

    def decode(self, latents: Tensor) -> Tensor:
        """Normalised latents to pixels."""

    def fingerprint(self) -> str:
        """Identify the VAE, so that latents from another one can be refused."""


class StreamingCodec(Protocol):
    """What a codec adds for videos of any length."""

    def decoder(self) -> Callable[[Tensor], Tensor]:
        """Return a stateful `decode`, for one batch whose latents come a few frames at a time."""


class InvertibleCodec(Protocol):
    """What a codec adds for `teacher-videos`."""

    def denormalise(self, latents: Tensor) -> Tensor:
        """The inverse of `normalise`."""


class Family(Protocol):
    """All that training needs. `abilities.py` has what a family may add to it.

    Its modules are called as `module(latents, timesteps, text, **extras)`, and return the
    velocity. The extras are the condition's, plus the arguments that the family's abilities add.
    """

    @property
    def codec(self) -> Codec: ...

    @property
    def latent_shape(self) -> Shape: ...

    def blueprint(self, run: Run, role: Role, weights: Path | None) -> Blueprint:
        """Return the role's model, with the family's pretrained weights.

        `weights` is a file that the loader will put in their place, so the family may ignore it.
        """


FAMILY = Service[Family]("family")
CODEC = Service[Codec]("codec")  # replaces the family's codec


def family_of(run: RunView) -> Family:
    return run.get(FAMILY)


def family_with(run: Run, ability: Callable[..., Ability], needed_by: str) -> Ability:
    """Return the family, or refuse it if it does not follow the protocol `ability`."""
    # Typed as a callable, since mypy takes no protocol for a `type[Ability]`.
    family, protocol = family_of(run), cast(type, ability)
    if not isinstance(family, protocol):
        raise unsupported(run, protocol, needed_by)
    return cast(Ability, family)


def name_of_family(run: Run) -> str:
    """The name under which the recipe selects the family's plugin."""
    return run.key_of(FAMILY)[1]


def unsupported(run: Run, ability: type, needed_by: str) -> UsageError:
    """The error for a family that does not follow the protocol `ability`."""
    family = family_of(run)
    lacking = sorted(name for name in get_protocol_members(ability) if not hasattr(family, name))
    return UsageError(
        f"{needed_by} does not work with the model family '{name_of_family(run)}', which lacks "
        f"{', '.join(lacking)} (see {ability.__module__}.{ability.__name__})"
    )


def require_of_codec(run: Run, needed_by: str, *members: str) -> None:
    """Refuse a codec that lacks `members`. A codec needs only those that its users call."""
    codec = family_of(run).codec
    if lacking := [name for name in members if not hasattr(codec, name)]:
        raise UsageError(
            f"{needed_by} does not work with the model family '{name_of_family(run)}', whose codec "
            f"lacks {', '.join(lacking)} (see {Codec.__module__}.Codec)"
        )


def pixel_frames(codec: Codec, latent_frames: int) -> int:
    """The first latent frame stands for one frame, and each later one for a stride of them."""
    return (latent_frames - 1) * codec.stride[0] + 1


def pixel_size(codec: Codec, shape: Shape) -> tuple[int, int, int]:
    """The frames, height and width of the video that latents of `shape` decode to."""
    _, frames, height, width = shape
    return pixel_frames(codec, frames), height * codec.stride[1], width * codec.stride[2]


def latent_shape(codec: Codec, frames: int, height: int, width: int) -> Shape:
    """The inverse of `pixel_size`."""
    time, rows, columns = codec.stride
    return codec.channels, (frames - 1) // time + 1, height // rows, width // columns
