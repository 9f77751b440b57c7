"""Distribution matching distillation (Yin et al., arXiv 2311.18828 and 2405.14867)."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, cast

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fvtrain import Batch, Options, Role, Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    DATA,
    DMD,
    LORA,
    SAMPLE,
    SAMPLER,
    Denoiser,
    Price,
    Remedy,
    condition_of,
    critic_of,
    dmd_direction,
    dmd_scoring,
    flow,
    memory_remedies,
    negative_for,
    new_frames,
    on_model_call,
    teacher_of,
)
from fvtrain_plugins.methods import sampler_keys

Timestep = Annotated[float, Field(ge=0, le=1000)]
LEAST_NORMALISER = 1e-5  # at the timestep 0, the teacher returns the sample itself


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
        share_rollout: bool = False
        """Fit the critic in the student's update, on the pass that scores the student's sample.
        It needs `run.critic_updates = 0`."""
        critic_weighting: Literal["uniform", "trigflow"] = "uniform"
        """`trigflow` weights the critic's squared error by σ² + (1 − σ)², as rCM does."""

        @model_validator(mode="after")
        def _ordered(self) -> Self:
            if self.min_timestep > self.max_timestep:
                raise ValueError("min_timestep must not be above max_timestep")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options
        self._watched: Denoiser | None = None  # the one whose hidden states another loss reads
        self._is_fitting = False
        if not options.share_rollout:  # the kernel asks for critic updates if there is this hook
            self.critic_loss = hookimpl(lambda batch: self._fit_critic(batch)[1])

    @hookimpl
    def configure(self, run: Run) -> None:
        if self.options.share_rollout and run.settings.run.critic_updates:
            problem = f"must be 0 with {'.'.join(run.key_of(self, 'share_rollout'))}"
            raise run.recipe.error(("run", "critic_updates"), problem)
        self.critic, self.teacher = critic_of(run), teacher_of(run)

    @hookimpl
    def check(self, run: Run) -> None:
        self.critic.expect(self.score_timestep)
        self.teacher.check_guidance(self.options.guidance, run.key_of(self, "guidance"))
        lora = run.find(LORA)
        if run.settings.precision.frozen == "float8" and not (lora and lora.shares_base):
            run.note(
                "warning: the teacher's rounding to fp8 counts as a difference from the critic. "
                "For bf16 in less memory, unset precision.frozen and set roles.teacher.stream"
            )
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
        return self._scoring(batch).noising

    def _scoring(self, batch: Batch) -> flow.Scoring:
        if "dmd_scoring" not in batch.scratch:
            routed = self.critic if self.critic.boundary is not None else self.teacher
            drawn = [row[0] for row in routed.draw_timesteps(batch, "score", self.score_timestep)]
            sample = batch.sample.detach()
            noise = batch.normal("score_noise", sample.shape[1:])
            noising = flow.Noising(noise, flow.as_timesteps(drawn, noise), drawn[0])
            noisy = noising.applied(sample)
            plain = changed = flow.Scoring(noising, noisy, noise - sample, drawn[0], noisy)
            for change in batch.run.implementers(dmd_scoring.name).values():
                changed = cast(flow.Scoring | None, change(batch=batch, scoring=changed)) or changed
            batch.scratch |= {"dmd_scoring": changed, "dmd_is_plain": changed is plain}
        scoring: flow.Scoring = batch.scratch["dmd_scoring"]
        return scoring

    def _fit_critic(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the critic's velocity, and its loss."""
        scoring = self._scoring(batch)
        self._is_fitting = True
        velocity = self._critic_velocity(batch)
        self._is_fitting = False
        errors = new_frames(batch, velocity - scoring.target).square()
        if self.options.critic_weighting == "trigflow":
            sigma = flow.sigma(scoring.noising.timesteps)
            errors = errors * (sigma**2 + (1 - sigma) ** 2)
        return velocity.detach(), {"critic_loss": errors.mean()}

    @on_model_call.impl
    def refuse_gradient_through_the_critic(self, role: Role) -> None:
        """In a shared update, such a gradient would train the critic too."""
        is_shared = self.options.share_rollout and role.kind == self.critic.name
        if is_shared and torch.is_grad_enabled() and not self._is_fitting:
            raise UsageError("with share_rollout, no other loss may call the critic with gradient")

    @hookimpl
    def student_loss(self, run: Run, batch: Batch) -> dict[str, Tensor]:
        sample, scoring = new_frames(batch, batch.sample), self._scoring(batch)

        def x0_of(noisy: Tensor, velocity: Tensor) -> Tensor:
            return new_frames(batch, flow.to_x0(noisy, velocity, scoring.noising.timesteps))

        with run.region("critic_score"):
            if self.options.share_rollout:
                velocity, terms = self._fit_critic(batch)
            else:
                with torch.no_grad():
                    velocity, terms = self._critic_velocity(batch), {}
        with torch.no_grad():
            with run.region("teacher_score"):
                shown, (_, timesteps, routing) = scoring.teacher_noisy, scoring.noising
                watched = self._watched_velocity(batch, self.teacher)
                both = self._teacher_velocities(batch, shown, timesteps, routing, watched)
            fake, (real, unguided) = x0_of(scoring.noisy, velocity), (x0_of(shown, v) for v in both)
            direction = _direction(run, batch, sample.detach(), fake, real, unguided)
        batch.metrics["dmd_gradient_norm"] = direction.abs().mean()
        batch.metrics["dmd_score_timestep"] = timesteps.mean()
        # The paper's ½(x − stopgrad(x − g))², in an order that does not round g against x.
        return terms | {"dmd_loss": (sample - sample.detach() + direction).square().mean() / 2}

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

    def _watched_velocity(self, batch: Batch, denoiser: Denoiser) -> Tensor | None:
        """Return the watched pass's velocity, if DMD would only repeat that pass."""
        if denoiser is self._watched and batch.scratch["dmd_is_plain"]:
            return self._watched_pass(batch)[0]
        return None

    def _critic_velocity(self, batch: Batch) -> Tensor:
        scoring = self._scoring(batch)
        if (watched := self._watched_velocity(batch, self.critic)) is not None:
            return watched
        critic = self.critic.at(scoring.critic_timestep)
        return critic(scoring.noisy, scoring.noising.timesteps, condition_of(batch))

    def teacher_velocity(
        self, batch: Batch, noisy: Tensor, timesteps: Tensor, routing: float
    ) -> Tensor:
        with torch.no_grad():
            return self._teacher_velocities(batch, noisy, timesteps, routing, None)[0]

    def _teacher_velocities(
        self, batch: Batch, noisy: Tensor, timesteps: Tensor, routing: float, known: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the guided velocity and the unguided one, which may be `known` already."""
        teacher, condition = self.teacher.at(routing), condition_of(batch)
        if self.negative is None:
            conditional = teacher(noisy, timesteps, condition) if known is None else known
            return conditional, conditional
        if known is None:
            conditional, unconditional = teacher.branches(
                noisy, timesteps, condition, self.negative, together=self.options.batch_guidance
            )
        else:
            conditional = known
            unconditional = teacher(noisy, timesteps, condition.unconditional(self.negative))
        scale = self.teacher.guidance_at(routing, self.options.guidance)
        return flow.guided(conditional, unconditional, scale), conditional


def _direction(
    run: Run, batch: Batch, sample: Tensor, fake: Tensor, real: Tensor, unguided: Tensor
) -> Tensor:
    """Return DMD's gradient for the sample, after each plugin has changed it in turn."""
    normaliser = (sample - real).abs().mean((1, 2, 3, 4), keepdim=True).clamp(min=LEAST_NORMALISER)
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
