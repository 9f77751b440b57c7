"""Decodes a video's latents as they come, through the causal VAE's own cache."""

from typing import Any

import torch
from torch import Tensor


class StreamingDecoder:
    """Decodes one video. `AutoencoderKLWan.decode` would clear its cache at every call."""

    def __init__(self, vae: Any) -> None:
        from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

        self.vae, self.is_first = vae, True
        convolutions = sum(isinstance(module, WanCausalConv3d) for module in vae.decoder.modules())
        self.cache: list[object] = [None] * convolutions

    def __call__(self, latents: Tensor) -> Tensor:
        """Decode the next raw latents. The very first gives one frame, and each later one four."""
        from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

        frames = []
        # One at a time, as several would multiply the decoder's activations.
        for latent in self.vae.post_quant_conv(latents).split(1, dim=2):
            state = {"feat_cache": self.cache, "feat_idx": [0], "first_chunk": self.is_first}
            frames.append(self.vae.decoder(latent, **state))
            self.is_first = False
        pixels = torch.cat(frames, dim=2)
        if self.vae.config.patch_size is not None:
            pixels = unpatchify(pixels, patch_size=self.vae.config.patch_size)
        return pixels.clamp(-1, 1)
