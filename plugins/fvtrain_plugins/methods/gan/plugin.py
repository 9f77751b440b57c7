"""The `gan` plugin: DMD2's GAN term (Yin et al., arXiv 2405.14867), as the video recipes use it.

R1 is by Mescheder et al. (arXiv 1801.04406), here as a finite difference.
"""

from typing import Annotated, Literal, cast

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus

from fvtrain import Batch, Blueprint, Options, Run, hookimpl
from fvtrain_plugins.api import (
    DATA,
    DMD,
    Condition,
    Expert,
    architecture_of,
    call_model,
    condition_of,
    critic_of,
    require_field,
    teacher_of,
)
from fvtrain_plugins.methods.gan.heads import GROUPS, AttentionHead, ConvolutionHead

HEAD = "gan_head"


class Gan:
    """A head on a denoiser's hidden states tells the student's samples from real videos."""

    needs = (DMD, DATA)
    reads = ("latents",)

    class Options(Options):
        backbone: Literal["teacher", "critic"] = "teacher"
        """The model whose hidden states the head reads. The head's loss trains the critic too,
        but never the teacher."""
        layers: list[NonNegativeInt] = Field(min_length=1)
        """The blocks whose outputs the head reads, counted from 0."""
        head: Literal["convolution", "attention"] = "convolution"
        """The head's design. Its optimizer is that of `[roles.gan_head]`."""
        channels: Annotated[int, Field(ge=2 * GROUPS, le=8192, multiple_of=GROUPS)] = 256
        """The head's width."""
        scales: list[PositiveInt] = Field([1, 2, 4, 8, 16], min_length=1, max_length=16)
        """The sides, in tokens, of the cells that the convolution head pools."""
        weight: NonNegativeFloat = 0.03
        """The weight of the student's GAN loss, which is added to the DMD loss."""
        head_weight: PositiveFloat = 1.0
        """The weight of the head's loss, which is added to the critic's loss."""
        r1: NonNegativeFloat = 0.0
        """The weight of the R1 penalty, which takes one more pass over the real videos."""
        r1_noise: PositiveFloat = 0.1
        """The standard deviation of R1's perturbation. Much less is lost in bf16's rounding."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def configure(self, run: Run) -> None:
        self.run, self.dmd = run, run.get(DMD)
        self.backbone = critic_of(run) if self.options.backbone == "critic" else teacher_of(run)
        self.dmd.keep_hidden_states(self.backbone, self.options.layers)
        self.updates = run.settings.run.steps * run.settings.run.critic_updates
        # Two experts' hidden states have nothing in common, so each has a head of its own.
        self.heads = {
            expert: run.declare_role(
                HEAD + expert.role.name.removeprefix(self.backbone.name),
                trainable=True,
                kind=HEAD,
                updates=self.updates,
                learns_in="critic",
            )
            for expert in self.backbone.experts
        }

    @hookimpl
    def check(self, run: Run) -> None:
        table, layers = run.key_of(self), self.options.layers
        require_field(run, "latents", f"plugin '{table[1]}' (see `fvtrain teacher-videos`)")
        for expert in self.backbone.experts:
            depth = architecture_of(run, expert.role, ".".join(table)).depth
            if layers != sorted(set(layers)) or layers[-1] >= depth:
                raise run.recipe.error((*table, "layers"), f"must rise, and stay below {depth}")
        if self.options.head == "attention":
            run.note_unused((*table, "scales"), "the head is 'attention'")
        if not self.options.r1:
            run.note_unused((*table, "r1_noise"), "r1 is 0")
        if self.backbone.boundary is not None:
            low = self.backbone.share_below(self.dmd.score_timestep)
            for head, share in zip(self.heads.values(), (1 - low, low), strict=True):
                planned = max(1, round(self.updates * share))
                head.schedule_updates = head.options.schedule_updates or planned

    @hookimpl
    def setup(self, run: Run) -> None:
        self.backbone.load()
        for expert, role in self.heads.items():
            width = architecture_of(run, expert.role, ".".join(run.key_of(self))).width
            with run.random.at(role.name).seeded():
                head = self._new_head(width)
            run.load_role(role, Blueprint(head, exact=[head]))

    def _new_head(self, width: int) -> nn.Module:
        options, blocks = self.options, len(self.options.layers)
        if options.head == "attention":
            return AttentionHead(blocks, width, options.channels)
        return ConvolutionHead(blocks, width, options.channels, options.scales)

    @hookimpl
    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        options, noising = self.options, self.dmd.noising(batch)
        noisy_real = noising.applied(batch.data["latents"])
        videos = [noisy_real]
        if options.r1:
            nudge = batch.normal("r1_noise", noisy_real.shape[1:])
            videos.append(noisy_real + options.r1_noise * nudge)
        fake, real, *nudged = self._logits(batch, videos)
        batch.metrics |= {"gan_fake_logit": fake.mean(), "gan_real_logit": real.mean()}
        terms = {"gan_head_loss": options.head_weight * (softplus(fake) + softplus(-real)).mean()}
        if options.r1:
            terms["gan_r1"] = options.r1 * ((nudged[0] - real) / options.r1_noise).square().mean()
        return terms

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        (fake,) = self._logits(batch, [])
        return {"gan_loss": self.options.weight * softplus(-fake).mean()}

    def _logits(self, batch: Batch, noisy_videos: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the logits of the student's noised sample, then of each of `noisy_videos`."""
        noising, passes = self.dmd.noising(batch), []
        expert = self.backbone.at(noising.routing_timestep)
        if (dmd_pass := self.dmd.hidden_states(batch)) is not None:
            passes.append(dmd_pass)
        else:
            noisy_videos = [noising.applied(batch.sample), *noisy_videos]
        if noisy_videos:
            passes.append(self._hidden_states(batch, expert, noisy_videos))
        hidden = [torch.cat(layer_outputs) for layer_outputs in zip(*passes, strict=True)]
        logits = cast(Tensor, call_model(self.run, self.heads[expert], *hidden))
        return torch.split(logits.float(), len(batch))

    def _hidden_states(self, batch: Batch, expert: Expert, videos: list[Tensor]) -> list[Tensor]:
        timesteps = self.dmd.noising(batch).timesteps.repeat(len(videos))
        condition = Condition.cat([condition_of(batch)] * len(videos))
        with torch.set_grad_enabled(expert.role.trainable):
            return expert.features(torch.cat(videos), timesteps, condition, self.options.layers)
