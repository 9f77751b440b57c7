"""Runs the student's sampler up to an exit: from noise, or from a state on the way."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fvtrain import Batch, UsageError
from fvtrain_plugins.api import Condition, Sampler, Schedule, Step, condition_of, flow, shape_of


class Rolled(NamedTuple):
    sample: Tensor
    exit_step: int
    timesteps: Tensor | None  # [B, steps], if they are random
    exit_input: Tensor | None  # if it is asked for


@dataclass
class Roller:
    sampler: Sampler
    random_shift: float | None
    history_gradient: bool
    keeps_exit_input: bool

    def from_noise(self, group: list[Batch], schedule: Schedule, exits: list[int]) -> list[Rolled]:
        """Run micro-batches of one size together. Their `exits` fall."""
        size, drawn = len(group[0]), [self._draw_timesteps(batch) for batch in group]
        own = [timesteps for timesteps in drawn if timesteps is not None]
        sampler = replace(self.sampler, own_timesteps=torch.cat(own)) if own else self.sampler
        inputs = _Inputs(exits if self.keeps_exit_input else [])
        samples = sampler.generate(
            Condition.cat([condition_of(batch) for batch in group]),
            lambda purpose: torch.cat([batch.normal(purpose, shape_of(batch)) for batch in group]),
            str(schedule),
            rows=[size * sum(at >= step for at in exits) for step in range(max(exits) + 1)],
            history_gradient=self.history_gradient and group[0].is_student,
            observe=inputs.keep,
        )
        return [
            Rolled(sample, step, timesteps, inputs.of(step, slice(n * size, (n + 1) * size)))
            for n, (sample, step, timesteps) in enumerate(
                zip(torch.split(samples, size), exits, drawn, strict=True)
            )
        ]

    def from_data(self, batch: Batch, step: int) -> Rolled:
        drawn = self._draw_timesteps(batch)
        timesteps = self.sampler.timesteps[step] if drawn is None else drawn[:, step]
        noisy = flow.add_noise(
            batch.data["latents"], batch.normal("noise.0", shape_of(batch)), timesteps
        )
        return self.from_state(batch, noisy, [step], origin=batch)

    def from_state(self, batch: Batch, noisy: Tensor, steps: list[int], origin: Batch) -> Rolled:
        """Take only `steps`, the first of them on `noisy`, at the timesteps that `origin` drew."""
        drawn = self._draw_timesteps(origin)
        sampler = replace(
            self.sampler,
            timesteps=[self.sampler.timesteps[step] for step in steps],
            own_timesteps=None if drawn is None else torch.stack([drawn[:, s] for s in steps], 1),
        )
        purposes = {f"noise.{index}": f"noise.{step}" for index, step in enumerate(steps)}

        def noise(purpose: str) -> Tensor:
            if purpose == "noise.0":
                return noisy
            return batch.normal(purposes.get(purpose, purpose), shape_of(batch))

        inputs = _Inputs([len(steps) - 1])
        sample = sampler.generate(
            condition_of(batch),
            noise,
            "F" * len(steps),
            history_gradient=self.history_gradient and batch.is_student,
            observe=inputs.keep,
        )
        return Rolled(sample, steps[-1], drawn, inputs.of(len(steps) - 1, slice(None)))

    def exit_input(self, rolled: Rolled) -> tuple[Tensor, Tensor]:
        if rolled.exit_input is None:
            raise UsageError("call the rollout's keep_exit_input(...) in configure")
        return rolled.exit_input, self._timesteps(rolled, rolled.exit_step)

    def handed_over(self, batch: Batch, rolled: Rolled, step: int) -> Tensor:
        (noisy, now), then = self.exit_input(rolled), self._timesteps(rolled, step)
        noise = batch.normal(f"noise.{step}", shape_of(batch))
        return self.sampler.next_input(noisy, rolled.sample, now, then, noise)

    def _timesteps(self, rolled: Rolled, step: int) -> Tensor:
        if rolled.timesteps is not None:
            return rolled.timesteps[:, step]
        return flow.as_timesteps([self.sampler.timesteps[step]] * len(rolled.sample), rolled.sample)

    def _draw_timesteps(self, batch: Batch) -> Tensor | None:
        """After pure noise, each timestep is the lower of the last one and a new draw."""
        shift, top = self.random_shift, flow.MAX_TIMESTEP
        if shift is None:
            return None
        rows = [[top] for _ in batch.indices]
        for step in range(1, len(self.sampler.timesteps)):
            for row, share in zip(rows, batch.uniform(f"timestep.{step}"), strict=True):
                row.append(min(row[-1], flow.shifted(top * (1 - share), shift)))
        return torch.tensor(rows).to(batch.run.device, non_blocking=True)


class _Inputs:
    """Keeps the input of some steps, for every chunk."""

    def __init__(self, steps: Collection[int]) -> None:
        self._chunks: dict[int, list[Tensor]] = {step: [] for step in steps}

    def keep(self, step: Step, x0: Tensor) -> None:
        if step.index in self._chunks:
            self._chunks[step.index].append(step.noisy)

    def of(self, step: int, rows: slice) -> Tensor | None:
        return torch.cat(self._chunks[step], dim=2)[rows] if self._chunks else None
