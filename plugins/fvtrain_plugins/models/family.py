"""What a model family and its codec provide. Methods know models only through these."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from fvtrain import Blueprint, Role, Run


class Codec(Protocol):
    """Text to embeddings, and pixels to latents and back."""

    channels: int
    stride: tuple[int, int, int]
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
        """Raw latents to those that the denoisers see."""

    def decode(self, latents: Tensor) -> Tensor:
        """Normalised latents to pixels."""

    def fingerprint(self) -> str:
        """Tells this VAE's latents from another's."""


class Family(Protocol):
    """The service `family`.

    Its modules are called as `module(latents, timesteps, text)` and return the velocity. Causal
    recipes also pass `causal`, `clean`, `cache` and `keys_only`, as `wan.transformer.Wan` takes.
    """

    codec: Codec
    latent_shape: tuple[int, int, int, int]  # C, F, H, W

    def blueprint(self, run: Run, role: Role, weights: Path | None) -> Blueprint:
        """The role's model. `weights` is a whole model that fvtrain saved, to load instead."""


def family_of(run: Run) -> Family:
    family: Family = run.services["family"]
    return family
