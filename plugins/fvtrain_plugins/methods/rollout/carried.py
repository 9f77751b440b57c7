"""Carried rollouts, after FastVideo: each update takes one more step of a walk down the exits.

The critic's updates and the student's have a walk each, so both meet every exit. All samples are
at the same step, so that all ranks call the same expert.
"""

from typing import Any

import torch
from torch import Tensor

from fvtrain import Batch, Run
from fvtrain_plugins.api import is_dry, shape_of
from fvtrain_plugins.methods.rollout.exits import updates_before
from fvtrain_plugins.methods.rollout.rolling import Rolled, Roller


class Walks:
    """Keeps each sample's noisy state between updates."""

    def __init__(
        self, run: Run, roller: Roller, critic_exits: list[int], student_exits: list[int]
    ) -> None:
        self.run, self.roller = run, roller
        self.exits = {"critic": critic_exits, "student": student_exits}
        self._states: dict[str, Tensor] = {}
        self._last_update = self._last_skipped = -1

    def origin(self, batch: Batch) -> Batch:
        """Return the micro-batch that began `batch`'s walk, and gave it its prompts."""
        walk = self._unbroken_walk(batch)
        return walk[0] if len(walk) > 1 else batch

    def _unbroken_walk(self, batch: Batch) -> list[Batch]:
        """Return the walk up to `batch`, or nothing if its remaining updates must start anew."""
        run, count = self.run, updates_before(batch)
        first = count - count % len(self.exits[_kind(batch)])
        walk = [self._batch_at(number, batch) for number in range(first, count + 1)]
        # A short update, as at an epoch's end, has other samples.
        sizes = {run.call("update_size", number=other.update) for other in walk}
        is_whole = sizes <= {None, run.settings.run.global_batch}
        return walk if is_whole and walk[0].update > self._last_skipped else []

    def break_off(self) -> None:
        """Call it after a skipped update, whose prompts or state would spoil the next ones."""
        self._last_skipped = self._last_update
        self._states.clear()

    def _batch_at(self, number: int, like: Batch) -> Batch:
        updates = self.run.settings.run.critic_updates
        steps_before, phase = (number, updates) if like.is_student else divmod(number, updates)
        return Batch(self.run, steps_before + 1, phase, like.indices)

    def go_on(self, batch: Batch, exit_step: int) -> Rolled:
        """Take the steps since the walk's last exit. If its state is lost, take them all."""
        exits, origin = self.exits[_kind(batch)], self.origin(batch)
        self._last_update = batch.update
        trained = self.roller.sampler.trained_schedule.steps
        last_exit = max((step for step in exits if step < exit_step), default=-1)
        steps = [step for step in trained if last_exit < step <= exit_step]
        kept = [self._states.pop(key) for key in _keys(batch, steps[0]) if key in self._states]
        if len(kept) == len(batch) and origin is not batch:
            noisy = torch.stack(kept)
        else:
            noisy = batch.normal("noise.0", shape_of(batch))
            if not is_dry(self.run):  # a plan has no state, but must count only the usual steps
                steps = [step for step in trained if step <= exit_step]
        rolled = self.roller.from_state(batch, noisy, steps, origin)
        if exit_step < exits[-1] and self._unbroken_walk(batch):
            following = trained[trained.index(exit_step) + 1]
            state = self.roller.handed_over(batch, rolled, following)
            self._states |= zip(_keys(batch, following), state, strict=True)
        return rolled

    def state_dict(self) -> dict[str, Any]:
        """Each rank saves its samples by index, so any layout can resume with nothing gathered."""
        rows = {key: row.clone() for key, row in self._states.items()}
        return {"walks": self._settings(), "last_skipped": self._last_skipped, **rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Under other settings the states would meet other prompts, so they are made again."""
        if state.get("walks") != self._settings():
            return
        self._last_skipped = state["last_skipped"]
        updates = self.run.batches(self.run.step + 1)
        ours = {str(index) for update in updates for batch in update for index in batch.indices}
        self._states = {key: row for key, row in state.items() if key.rpartition(".")[2] in ours}

    def _settings(self) -> str:
        options = self.run.settings.run
        return repr((options.global_batch, options.critic_updates, self.exits))


def _kind(batch: Batch) -> str:
    return "student" if batch.is_student else "critic"


def _keys(batch: Batch, step: int) -> list[str]:
    return [f"{_kind(batch)}.{step}.{index}" for index in batch.indices]
