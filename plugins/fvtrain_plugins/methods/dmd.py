"""Distribution matching distillation (Yin et al., arXiv 2311.18828 and 2405.14867)."""

from collections.abc import Sequence
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    DATA,
    DMD,
    SAMPLE,
    SAMPLER,
    Denoiser,
    Price,
    Remedy,
    condition_of,
    critic_of,
    dmd_direction,
    flow,
    memory_remedies,
    negative_for,
    new_frames,
    teacher_of,
)
from fvtrain_plugins.methods import sampler_keys

Timestep = Annotated[float, Field(ge=0, le=1000)]


class Dmd:
    """Moves the student's samples from the critic's density towards the teacher's."""

    provides = (DMD,)
    needs = (SAMPLE, SAMPLER, DATA)
    free_keys = ("batch_guidance",)

    class Options(Options):
        guidance: flow.Guidance = 4.0
        """The teacher's w in uncond + w·(cond − uncond), or [high, low noise] for two experts.
        Self-Forcing's guidance scale of 3 is 4 here."""
        shift: flow.Shift = 5.0
        """Shift of the timesteps at which samples are scored."""
        min_timestep: Timestep = 20.0
        """The lowest timestep at which samples are scored. It clamps the shifted timestep."""
        max_timestep: Timestep = 980.0
        """The highest timestep at which samples are scored. It clamps the shifted timestep."""
        batch_guidance: bool = False
        """Run the teacher's two passes as one batch: fewer calls, twice the activations."""

        @model_validator(mode="after")
        def _ordered(self) -> Self:
            if self.min_timestep > self.max_timestep:
                raise ValueError("min_timestep must not be above max_timestep")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options
        self._watched: Denoiser | None = None  # the one whose hidden states another loss reads

    @hookimpl
    def configure(self, run: Run) -> None:
        self.critic, self.teacher = critic_of(run), teacher_of(run)

    @hookimpl
    def check(self, run: Run) -> None:
        self.critic.expect(self.score_timestep)
        self.teacher.check_guidance(self.options.guidance, run.key_of(self, "guidance"))
        if self.options.guidance == 1:
            run.note_unused(run.key_of(self, "batch_guidance"), "guidance is 1")
            sampler_keys.note_unused_negative_prompt(run)
        elif self._watched is self.teacher and self.options.batch_guidance:
            reason = "only one of the teacher's passes has gradient"
            run.note_unused(run.key_of(self, "batch_guidance"), reason)

    @hookimpl
    def setup(self, run: Run) -> None:
        self.critic.load()
        self.teacher.load()
        self.negative = negative_for(run, self.options.guidance)

    def score_timestep(self, share: float) -> float:
        timestep = flow.shifted(min(int(share * 1000), 999), self.options.shift)
        return min(max(timestep, self.options.min_timestep), self.options.max_timestep)

    def noising(self, batch: Batch) -> flow.Noising:
        if "dmd_noising" not in batch.scratch:
            routed = self.critic if self.critic.boundary is not None else self.teacher
            drawn = [row[0] for row in routed.draw_timesteps(batch, "score", self.score_timestep)]
            noise = batch.normal("score_noise", batch.sample.shape[1:])
            timesteps = flow.as_timesteps(drawn, noise)
            batch.scratch["dmd_noising"] = flow.Noising(noise, timesteps, drawn[0])
        noising: flow.Noising = batch.scratch["dmd_noising"]
        return noising

    @hookimpl
    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        velocity = self._velocity(batch, self.critic)
        target = self.noising(batch).noise - batch.sample
        return {"critic_loss": mse_loss(new_frames(batch, velocity), new_frames(batch, target))}

    @hookimpl
    def student_loss(self, run: Run, batch: Batch) -> dict[str, Tensor]:
        sample, noising = new_frames(batch, batch.sample), self.noising(batch)
        with torch.no_grad():
            noisy = noising.applied(batch.sample)

            def x0_of(velocity: Tensor) -> Tensor:
                return new_frames(batch, flow.to_x0(noisy, velocity, noising.timesteps))

            with run.region("critic_score"):
                fake = x0_of(self._velocity(batch, self.critic))
            with run.region("teacher_score"):
                real, unguided = map(x0_of, self._teacher_velocities(batch, noisy))
            direction = _direction(run, batch, sample.detach(), fake, real, unguided)
        batch.metrics["dmd_gradient_norm"] = direction.abs().mean()
        batch.metrics["dmd_score_timestep"] = noising.timesteps.mean()
        # The paper's ½(x − stopgrad(x − g))², in an order that does not round g against x.
        return {"dmd_loss": (sample - sample.detach() + direction).square().mean() / 2}

    @memory_remedies.impl
    def remedies(self) -> list[Remedy] | None:
        if not self.options.batch_guidance:
            return None
        return [Remedy(Price.MORE_CALLS, {"batch_guidance": False})]

    def keep_hidden_states(self, denoiser: Denoiser, layers: Sequence[int]) -> None:
        if self._watched:
            raise UsageError("two plugins ask for the hidden states of DMD's passes")
        self._watched, self._layers = denoiser, layers

    def hidden_states(self, batch: Batch) -> list[Tensor] | None:
        if batch.is_student or self._watched is self.critic:
            return self._watched_pass(batch)[1]
        return None

    def _watched_pass(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return the watched denoiser's velocity and hidden states, computed once per batch."""
        assert self._watched is not None
        if "dmd_pass" not in batch.scratch:
            noising = self.noising(batch)
            with torch.enable_grad():
                velocity, hidden = self._watched.at(noising.routing_timestep).with_features(
                    noising.applied(batch.sample),
                    noising.timesteps,
                    condition_of(batch),
                    self._layers,
                )
            batch.scratch["dmd_pass"] = velocity.detach() if batch.is_student else velocity, hidden
        result: tuple[Tensor, list[Tensor]] = batch.scratch["dmd_pass"]
        return result

    def _velocity(self, batch: Batch, denoiser: Denoiser) -> Tensor:
        """Return the unguided velocity for the noised sample."""
        if denoiser is self._watched:
            return self._watched_pass(batch)[0]
        noising = self.noising(batch)
        noisy = noising.applied(batch.sample.detach())
        return denoiser.at(noising.routing_timestep)(noisy, noising.timesteps, condition_of(batch))

    def _teacher_velocities(self, batch: Batch, noisy: Tensor) -> tuple[Tensor, Tensor]:
        """Return the guided velocity and the unguided one."""
        if self.negative is None:
            conditional = self._velocity(batch, self.teacher)
            return conditional, conditional
        (_, timesteps, routing_timestep), condition = self.noising(batch), condition_of(batch)
        teacher = self.teacher.at(routing_timestep)
        scale = self.teacher.guidance_at(routing_timestep, self.options.guidance)
        if self.options.batch_guidance and self._watched is not self.teacher:
            conditional, unconditional = teacher.branches(
                noisy, timesteps, condition, self.negative, together=True
            )
        else:
            conditional = self._velocity(batch, self.teacher)
            unconditional = teacher(noisy, timesteps, condition.unconditional(self.negative))
        return flow.guided(conditional, unconditional, scale), conditional


def _direction(
    run: Run, batch: Batch, sample: Tensor, fake: Tensor, real: Tensor, unguided: Tensor
) -> Tensor:
    """Return DMD's gradient for the sample, after each plugin has changed it in turn."""
    normaliser = (sample - real).abs().mean((1, 2, 3, 4), keepdim=True)
    direction = (fake - real) / normaliser
    scores = {"fake": fake, "real": real, "unguided": unguided, "normaliser": normaliser}
    for plugin, change in run.implementers(dmd_direction.name).items():
        changed = change(batch=batch, direction=direction, sample=sample, **scores)
        if isinstance(changed, Tensor) and changed.shape == sample.shape:
            direction = changed
        elif changed is not None:  # the loss would broadcast it
            shape = list(sample.shape)
            raise UsageError(f"plugin '{plugin}': dmd_direction must return a tensor of {shape}")
    return direction
