"""The `rollout` plugin: the student's sample, from its own sampler stopped at a random step.

With a causal sampler this is Self-Forcing (Huang et al., arXiv 2506.08009); otherwise it is
DMD2's backward simulation (Yin et al., arXiv 2405.14867).
"""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    DATA,
    PREDICTOR,
    ROLLOUT,
    SAMPLE,
    SAMPLER,
    Condition,
    Price,
    Remedy,
    Sampler,
    Schedule,
    condition_of,
    flow,
    memory_remedies,
    sampler_of,
    shape_of,
)
from fvtrain_plugins.methods import sampler_keys

Weight = Annotated[int, Field(ge=0, le=1000)]


class Rollout:
    """Makes the student's sample by sampling up to a random exit step."""

    provides = (SAMPLE, ROLLOUT)
    needs = (SAMPLER, DATA)
    free_keys = ("batch_critic", "batch_critic_limit")

    class Options(Options):
        start: Literal["noise", "data"] = "noise"
        """Where a rollout starts. `data` noises a real video and takes only the exit step."""
        exit_step: NonNegativeInt | None = None
        """Always exit at this step, counted from 0. Unset: drawn for each update."""
        exit_weights: list[Weight] | None = None
        """How often each step is drawn as the exit, relative to the others. Unset: equally."""
        other_exits: dict[str, Weight] = {}
        """Other schedules that are drawn as exits too, with their weights, as in `{F--F = 1}`."""
        history_gradient: bool = False
        """Let gradient reach earlier chunks through their keys and values, as Self-Forcing does."""
        batch_critic: bool = False
        """Make all of a step's critic rollouts in one batch: fewer calls, more memory."""
        batch_critic_limit: PositiveInt | None = None
        """The most critic updates whose rollouts `batch_critic` joins, if all would not fit."""
        reuse: PositiveInt = 1
        """Critic updates that share one rollout and its prompts. Above 1, results change."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reads = ("latents",) if options.start == "data" else ()
        self.batches_critic = options.batch_critic and options.start == "noise"
        self.reuses, self.history_gradient = options.reuse > 1, options.history_gradient
        # The data and sample of the step's later critic updates, by phase and sample indices.
        self._prepared: dict[tuple[int, range], tuple[dict[str, Any], Tensor]] = {}
        self._skipped_updates = 0

    @hookimpl
    def check(self, run: Run) -> None:
        sampler, predictor = sampler_of(run).sampler, run.find(PREDICTOR)
        self._check_options(run, sampler)
        self.trained = sampler.trained_schedule
        # An exit is an index into this list: first the steps, then `other_exits`.
        self.schedules = [self.trained.until(step) for step in range(len(sampler.timesteps))]
        only_predictor_learns = predictor is not None and not predictor.trains_full
        self.exits = self._exits_at_steps(run, sampler, only_predictor_learns)
        self.exits += self._other_exits(run, sampler, only_predictor_learns)
        if not self.exits:
            raise run.recipe.error(run.key_of(self, "exit_weights"), "leaves no exit that learns")
        # Gradient reaches the student at its last F, even if P steps follow.
        last_full = [max(part.rindex("F") for part in schedule) for schedule in self.schedules]
        timesteps = [sampler.timesteps[step] for step in last_full]
        if self.options.exit_step is None:
            sampler.denoiser.expect(flow.quantile_of([timesteps[index] for index in self.exits]))
        self.student_exits = [
            index
            for index in self.exits
            if self.schedules[index].ends_in_prediction
            or sampler.denoiser.at(timesteps[index]).role.trainable
        ]
        if not self.student_exits:
            raise run.recipe.error(run.key_of(self, "exit_step"), "falls to a frozen expert")

    def _check_options(self, run: Run, sampler: Sampler) -> None:
        options = self.options
        if sampler.guidance != 1:
            raise run.recipe.error(run.key_of(SAMPLER, "guidance"), "must be 1 for a rollout")
        if options.history_gradient:
            sampler_keys.require_chunks(run, run.key_of(self, "history_gradient"))
        if options.start == "data" and (sampler.causal or "latents" not in run.get(DATA).fields):
            key = ".".join(run.key_of(self, "start"))
            raise UsageError(f"{key} = 'data' needs videos and a bidirectional student")
        if options.batch_critic and not self.batches_critic:
            run.note_unused(run.key_of(self, "batch_critic"), "from data there is only one step")
        if not options.batch_critic:
            run.note_unused(run.key_of(self, "batch_critic_limit"), "batch_critic is false")
        if options.reuse > max(1, run.settings.run.critic_updates):
            raise run.recipe.error(run.key_of(self, "reuse"), "exceeds run.critic_updates")

    def _exits_at_steps(self, run: Run, sampler: Sampler, only_predictor_learns: bool) -> list[int]:
        steps, fixed = self.trained.steps, self.options.exit_step
        weights_key = run.key_of(self, "exit_weights")
        if only_predictor_learns:
            steps = [step for step in steps if self.schedules[step].ends_in_prediction]
        if fixed is not None:
            if fixed not in steps:
                raise run.recipe.error(run.key_of(self, "exit_step"), f"must be in {steps}")
            run.note_unused(weights_key, "exit_step is set")
            return [fixed]
        weights = self.options.exit_weights or [1] * len(sampler.timesteps)
        if len(weights) != len(sampler.timesteps):
            problem = f"needs an entry for each of the {len(sampler.timesteps)} steps"
            raise run.recipe.error(weights_key, problem)
        equal_where_used = len({weights[step] for step in steps}) == 1 and len({*weights}) > 1
        if equal_where_used and not any(self.options.other_exits.values()):
            run.note_unused(weights_key, f"the only exits are the steps {steps}")
        return [step for step in steps for _ in range(weights[step])]

    def _other_exits(self, run: Run, sampler: Sampler, only_predictor_learns: bool) -> list[int]:
        if self.options.exit_step is not None:
            run.note_unused(run.key_of(self, "other_exits"), "exit_step is set")
            return []
        exits = []
        for text, weight in self.options.other_exits.items():
            if not weight:
                continue
            key = run.key_of(self, "other_exits", text)
            try:
                schedule = sampler.parse(text)
            except UsageError as error:
                raise run.recipe.error(key, str(error)) from None
            if only_predictor_learns and not schedule.ends_in_prediction:
                raise run.recipe.error(key, "ends in a step of Full, which is frozen")
            exits += [len(self.schedules)] * weight
            self.schedules.append(schedule)
        return exits

    def schedule(self, batch: Batch) -> Schedule:
        """Return the schedule up to the exit, which all ranks and samples of an update share."""
        return self.schedules[self._exit(batch)]

    def _exit(self, batch: Batch) -> int:
        exits = self.student_exits if batch.is_student else self.exits
        return exits[batch.shared.at("exit").integer(len(exits))]

    def exit_step(self, batch: Batch) -> int:
        return self.schedule(batch).steps[-1]

    def student_exit(self, run: Run) -> int:
        return self._exit(run.batches(run.step)[-1][0])

    @hookimpl
    def before_step(self) -> None:
        self._prepared.clear()

    @hookimpl(tryfirst=True)
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any] | None:
        """Give an update that reuses a rollout the data of that rollout."""
        self._forget_after_a_skip(run)
        data, _ = self._prepared.get((batch.phase, batch.indices), (None, None))
        return data if batch.step == run.step else None

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor:
        if batch.is_student:
            return self._roll(run, [batch])[0]
        self._forget_after_a_skip(run)
        if (batch.phase, batch.indices) not in self._prepared:
            self._roll_ahead(run, batch)
        batch.data, sample = self._prepared.pop((batch.phase, batch.indices))
        return sample

    @hookimpl
    def after_step(self, run: Run) -> None:
        run.metrics["exit_step"] = self.student_exit(run)

    @memory_remedies.impl
    def remedies(self) -> list[Remedy] | None:
        if not self.options.batch_critic:
            return None
        return [Remedy(Price.MORE_CALLS, {"batch_critic": False})]

    def _forget_after_a_skip(self, run: Run) -> None:
        """Drop prepared rollouts, as a non-finite one would spoil every update that reuses it."""
        if run.skipped_updates != self._skipped_updates:
            self._skipped_updates = run.skipped_updates
            self._prepared.clear()

    def _roll_ahead(self, run: Run, batch: Batch) -> None:
        """Prepare `batch`'s sample, and those of later updates that batch with it or reuse it."""
        reuse, later_phases = self.options.reuse, run.batches(batch.step)[batch.phase + 1 : -1]
        # Updates of one size are split alike, so all ranks pair the same micro-batches.
        later = [
            other
            for phase in later_phases
            for other in phase
            if (other.indices, other.update_size) == (batch.indices, batch.update_size)
        ]
        coming = [batch, *later]
        fresh = coming[::reuse][: self.options.batch_critic_limit if self.batches_critic else 1]
        for source, sample in zip(fresh, self._roll(run, fresh), strict=True):
            first = coming.index(source)
            for user in coming[first : first + reuse]:
                self._prepared[user.phase, user.indices] = source.data, sample

    def _roll(self, run: Run, batches: list[Batch]) -> list[Tensor]:
        """Return the sample of each micro-batch."""
        sampler = sampler_of(run).sampler
        if self.options.start == "data":
            return [self._from_data(sampler, batch) for batch in batches]
        by_shape: dict[tuple[tuple[int, ...], int], list[Batch]] = {}
        for batch in batches:
            shape = shape_of(batch), condition_of(batch).given_frames
            by_shape.setdefault(shape, []).append(batch)
        samples: dict[Batch, Tensor] = {}
        for same_shape in by_shape.values():
            for schedule, group in self._by_schedule(same_shape).items():
                samples |= zip(group, self._generate(sampler, schedule, group), strict=True)
        return [samples[batch] for batch in batches]

    def _by_schedule(self, batches: list[Batch]) -> dict[Schedule, list[Batch]]:
        """Group the micro-batches whose exits lie on one schedule, as they can run together."""
        groups: dict[Schedule, list[Batch]] = {}
        # The rows that exit first come last, so that they can drop off the batch's end.
        for batch in sorted(batches, key=self.exit_step, reverse=True):
            schedule, exit_step = self.schedule(batch), self.exit_step(batch)
            longer = (other for other in groups if other.until(exit_step) == schedule)
            groups.setdefault(next(longer, schedule), []).append(batch)
        return groups

    def _generate(
        self, sampler: Sampler, schedule: Schedule, group: list[Batch]
    ) -> tuple[Tensor, ...]:
        exits, size = [self.exit_step(batch) for batch in group], len(group[0])
        steps = range(max(exits) + 1)
        samples = sampler.generate(
            Condition.cat([condition_of(batch) for batch in group]),
            lambda purpose: torch.cat([batch.normal(purpose, shape_of(batch)) for batch in group]),
            str(schedule),
            rows=[size * sum(exit_step >= step for exit_step in exits) for step in steps],
            history_gradient=self.options.history_gradient and group[0].is_student,
        )
        return torch.split(samples, size)

    def _from_data(self, sampler: Sampler, batch: Batch) -> Tensor:
        timestep = sampler.timesteps[self.exit_step(batch)]
        noise = batch.normal("noise.0", shape_of(batch))
        noisy = flow.add_noise(batch.data["latents"], noise, timestep)
        timesteps = flow.as_timesteps([timestep] * len(batch), noisy)
        velocity = sampler.denoiser.at(timestep)(noisy, timesteps, condition_of(batch))
        return flow.to_x0(noisy, velocity, timestep)
