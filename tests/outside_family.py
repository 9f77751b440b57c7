"""A model family that has nothing to do with Wan, and a data source, as an outsider writes them."""

import torch

from fvtrain import Blueprint, hookimpl

MEAN, SPREAD = 2.0, 0.5


class Codec:
    channels, stride, text_shape, fps, negative_prompt = 3, (1, 1, 1), (1, 1), 1.0, ""

    def encode_text(self, prompts):
        return torch.zeros(len(prompts), 1, 1)

    def decode(self, latents):
        return latents


class Gaussian(torch.nn.Module):
    """The exact velocity for pixels that are normal with a learned mean."""

    def __init__(self, mean):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.full((1,), mean))

    def forward(self, latents, timesteps, text):
        sigma = timesteps.view(-1, 1, 1, 1, 1) / 1000
        variance = (1 - sigma) ** 2 * SPREAD**2 + sigma**2
        slope = (sigma - (1 - sigma) * SPREAD**2) / variance
        return slope * (latents - (1 - sigma) * self.mean) - self.mean


class Gaussians:
    kind = "model"
    provides = ("family",)
    codec, latent_shape = Codec(), (3, 1, 2, 2)

    def blueprint(self, run, role, weights):
        return Blueprint(Gaussian(MEAN if role.kind == "teacher" else 0.0))


class NoText:
    provides = ("data",)
    fields = ("text",)

    @hookimpl
    def load_data(self, run, batch):
        return {"text": run.services["family"].codec.encode_text([""] * len(batch))}


class PretrainedGaussians(Gaussians):
    """It always returns weights of its own, whatever it is handed."""

    def blueprint(self, run, role, weights):
        model = super().blueprint(run, role, weights).module
        return Blueprint(model, {"mean": model.mean.detach().clone()})
