"""The GAN term of DMD2 (Yin et al., arXiv 2405.14867), with a small head."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn.functional import softplus

import fvtrain
from fvtrain import Batch, Blueprint, Run, hookimpl
from fvtrain_plugins import api
from fvtrain_plugins.api import flow


class HiddenGan:
    """A head on a denoiser's hidden states tells the student's samples from real videos."""

    needs = (api.SAMPLE, api.DATA)
    reads = ("latents",)

    class Options(fvtrain.Options):
        backbone: Literal["teacher", "critic"] = "teacher"
        """The model whose hidden states the head reads. The head's loss trains the critic too."""
        layers: list[NonNegativeInt] = Field(min_length=1)
        """The blocks whose outputs the head reads."""
        weight: NonNegativeFloat = 0.03
        """The weight of the student's term."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def configure(self, run: Run) -> None:
        uses_critic = self.options.backbone == "critic"
        self.backbone = api.critic_of(run) if uses_critic else api.teacher_of(run)
        updates = run.settings.run.steps * run.settings.run.critic_updates
        self.head = run.declare_role("head", trainable=True, updates=updates, learns_in="critic")

    @hookimpl
    def check(self, run: Run) -> None:
        api.require_field(run, "latents", "the GAN term")

    @hookimpl
    def setup(self, run: Run) -> None:
        self.backbone.load()
        width = api.architecture_of(run, self.backbone.experts[0].role, "the GAN term").width
        width *= len(self.options.layers)
        with run.random.at("head").seeded():
            head = nn.Sequential(nn.Linear(width, 256), nn.SiLU(), nn.Linear(256, 1))
        run.load_role(self.head, Blueprint(head, exact=[head]))

    @hookimpl
    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        fake, real = self.logits(batch, batch.sample), self.logits(batch, batch.data["latents"])
        return {"head_loss": softplus(fake).mean() + softplus(-real).mean()}

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        fake = self.logits(batch, batch.sample)
        return {"gan_loss": self.options.weight * softplus(-fake).mean()}

    def logits(self, batch: Batch, clean: Tensor) -> Tensor:
        """Draws depend only on the batch, so fake and real videos get the same noise."""
        drawn = self.backbone.draw_timesteps(batch, "gan", lambda share: share * flow.MAX_TIMESTEP)
        timesteps = flow.as_timesteps([row[0] for row in drawn], clean)
        noisy = flow.add_noise(clean, batch.normal("gan_noise", clean.shape[1:]), timesteps)
        expert = self.backbone.at(drawn[0][0])
        hidden = expert.features(noisy, timesteps, api.condition_of(batch), self.options.layers)
        logits: Tensor = self.head.module(torch.cat(hidden, dim=4).mean((1, 2, 3)))
        return logits
