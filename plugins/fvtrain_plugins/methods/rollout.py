"""The `rollout` plugin: the student's sample, from its own sampler stopped at a random step.

With a causal sampler this is Self-Forcing (Huang et al., arXiv 2506.08009); otherwise it is
DMD2's backward simulation (Yin et al., arXiv 2405.14867).
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.models import flow
from fvtrain_plugins.models.denoiser import quantile_of
from fvtrain_plugins.models.family import family_of
from fvtrain_plugins.sampling.plugin import sampler_of


class Rollout:
    """Makes the student's sample by sampling up to a random exit step."""

    provides = ("sample", "rollout")
    needs = ("sampler", "data")

    class Options(Options):
        start: Literal["noise", "data"] = "noise"
        """`data` noises a real video to the exit step, in place of the steps before it."""
        exit_step: NonNegativeInt | None = None
        """Always exit here, counting from 0. Unset: drawn for each update."""
        exit_weights: list[Annotated[int, Field(gt=0, le=1000)]] | None = None
        """How often each step is drawn as the exit, relative to the others. Unset: equally."""
        history_gradient: bool = False
        """Let gradient reach earlier chunks through their keys and values, as Self-Forcing does."""
        batch_critic: bool = False
        """Make all of a step's critic rollouts in one batch: fewer calls, more memory."""
        reuse: PositiveInt = 1
        """Critic updates that share one rollout and its prompts. Above 1, results change."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reads = ("latents",) if options.start == "data" else ()

    @hookimpl
    def check(self, run: Run) -> None:
        options, sampler = self.options, sampler_of(run).sampler
        if sampler.guidance != 1:
            raise run.recipe.error(("plugins", "sampler", "guidance"), "must be 1 for a rollout")
        if options.history_gradient and not sampler.causal:
            raise UsageError("plugins.rollout.history_gradient needs plugins.sampler.chunk_frames")
        if options.start == "data" and (
            sampler.causal or "latents" not in run.services["data"].fields
        ):
            raise UsageError(
                "plugins.rollout.start = 'data' needs videos and a bidirectional student"
            )
        self.batched = options.batch_critic and options.start == "noise"
        if options.batch_critic and not self.batched:
            run.note("rollout: from data there is only one step, so batch_critic does not apply")
        if options.reuse > max(1, run.settings.run.critic_updates):
            raise run.recipe.error(("plugins", "rollout", "reuse"), "exceeds run.critic_updates")
        predictor = run.services.get("predictor")
        self.exits = list(range(predictor.first_exit if predictor else 0, len(sampler.timesteps)))
        if options.exit_step is not None:
            if options.exit_step not in self.exits:
                raise run.recipe.error(
                    ("plugins", "rollout", "exit_step"), f"must be in {self.exits}"
                )
            self.exits = [options.exit_step]
        else:
            weights = options.exit_weights or [1] * len(sampler.timesteps)
            if len(weights) != len(sampler.timesteps):
                problem = f"needs an entry for each of the {len(sampler.timesteps)} steps"
                raise run.recipe.error(("plugins", "rollout", "exit_weights"), problem)
            self.exits = [step for step in self.exits for _ in range(weights[step])]
            sampler.denoiser.expect(quantile_of([sampler.timesteps[step] for step in self.exits]))
        self.student_exits = [
            step
            for step in self.exits
            if predictor or sampler.denoiser.at(sampler.timesteps[step]).role.trainable
        ]
        if not self.student_exits:
            raise run.recipe.error(("plugins", "rollout", "exit_step"), "falls to a frozen expert")

    def exit_step(self, batch: Batch) -> int:
        """The same for every rank, sample and chunk of an update."""
        exits = self.student_exits if batch.is_student else self.exits
        return exits[batch.shared.at("exit").integer(len(exits))]

    def student_exit(self, run: Run) -> int:
        return self.exit_step(run.batches(run.step)[-1][0])

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor:
        if batch.is_student:
            return self._roll(run, [batch])[0]
        reuse, phases = self.options.reuse, run.batches(batch.step)[batch.phase : -1]
        coming = [each for phase in phases for each in phase if each.indices == batch.indices]
        fresh = [batch, *coming[reuse::reuse]] if self.batched else [batch]
        samples = self._roll(run, fresh)
        for place, later in enumerate(coming[: len(fresh) * reuse]):
            later.data, later.sample = fresh[place // reuse].data, samples[place // reuse]
        return samples[0]

    def _roll(self, run: Run, batches: list[Batch]) -> list[Tensor]:
        """The sample of each micro-batch, made together."""
        sampler, shape = sampler_of(run).sampler, family_of(run).latent_shape
        ranked = sorted(batches, key=self.exit_step, reverse=True)
        exits, first = [self.exit_step(batch) for batch in ranked], ranked[0]
        text = torch.cat([batch.data["text"] for batch in ranked])
        if self.options.start == "data":
            timestep = sampler.timesteps[exits[0]]
            noisy = flow.add_noise(first.data["latents"], first.normal("noise.0", shape), timestep)
            timesteps = flow.as_timesteps([timestep] * len(first), noisy)
            velocity = sampler.denoiser.at(timestep)(noisy, timesteps, text)
            return [flow.to_x0(noisy, velocity, timestep)]
        samples = sampler.generate(
            text,
            lambda purpose: torch.cat([batch.normal(purpose, shape) for batch in ranked]),
            sampler.default_schedule[: exits[0] + 1],
            rows=[len(first) * sum(e >= step for e in exits) for step in range(exits[0] + 1)],
            history_gradient=self.options.history_gradient and first.is_student,
        ).split(len(first))
        return [samples[ranked.index(batch)] for batch in batches]

    @hookimpl
    def after_step(self, run: Run) -> None:
        run.metrics["exit_step"] = self.student_exit(run)
