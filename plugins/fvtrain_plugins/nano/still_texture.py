"""An auxiliary loss that nano's teacher needs in order to carry texture through time."""

import math
from typing import Any

from einops import einsum
from torch import Tensor

from fvtrain import Batch, Run, hookimpl
from fvtrain_plugins.api import SAMPLE, condition_of, flow
from fvtrain_plugins.nano import weave

WEIGHT = 2.0


class NanoStillTexture:
    """Compares the velocity of weave's texture, averaged over the frames, with the exact one.

    That part is a small share of the flow loss, and lost in its noise. Left alone, so small a
    model makes the whole texture anew in each frame.
    """

    needs = (SAMPLE,)

    @hookimpl
    def on_start(self, run: Run) -> None:
        run.roles["student"].module.register_forward_hook(self._record)

    def _record(self, model: Any, inputs: tuple[Tensor, ...], velocity: Tensor) -> None:
        self.noisy, self.timesteps, self.velocity = inputs[0], inputs[1], velocity

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor] | None:
        _ = batch.sample  # its forward pass calls `_record`
        if condition_of(batch).given_frames:
            return None
        clean = batch.data["latents"]
        sigma = self.timesteps.reshape(-1, 1, 1, 1) / flow.MAX_TIMESTEP
        # The mean over frames is a Gaussian signal in Gaussian noise, with this ratio of variances.
        signal = weave.LATENT_VARIANCE * (1 + weave.STILL_SHARE * (clean.shape[2] - 1))
        gain = (sigma - (1 - sigma) * signal) / (sigma**2 + (1 - sigma) ** 2 * signal)
        error = _mean_stripes(self.velocity, clean) - gain * _mean_stripes(self.noisy, clean)
        return {"still_texture_loss": WEIGHT * error.square().mean()}


def _mean_stripes(latents: Tensor, clean: Tensor) -> Tensor:
    """Project the mean over frames of `latents` onto the stripes of `clean`'s background."""
    brightness = clean.unflatten(1, (3, -1)).flatten(2).mean(2)
    is_background = (brightness > brightness.amin(1, keepdim=True)).float()
    by_colour, stripes = latents.unflatten(1, (3, -1)).mean(3), weave.STRIPES.to(latents.device)
    products = einsum(by_colour, is_background, stripes, "b k c h w, b k, s c -> b s h w")
    return products / math.sqrt(weave.VALUES)
