"""A run's position in its data, which stays right when a resume changes the samples per step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fvtrain.config.settings import RunOptions


class Stretch(NamedTuple):
    """Consecutive past steps that had the same number of updates and the same global batch."""

    steps: int
    updates: int  # in each step
    batch: int


def stretches_until(saved: dict[str, Any], options: RunOptions) -> list[Stretch]:
    """The stretches of a run that resumes with `options` from the checkpoint state `saved`."""
    stretches = [Stretch(*fields) for fields in saved["stretches"]]
    before = saved["recipe"]["run"]
    steps = saved["student_step"] - sum(stretch.steps for stretch in stretches)
    last = Stretch(steps, before["critic_updates"] + 1, before["global_batch"])
    if (last.updates, last.batch) != (options.critic_updates + 1, options.global_batch):
        stretches.append(last)
    return stretches


def first_position(stretches: Sequence[Stretch], options: RunOptions, step: int, phase: int) -> int:
    """How many samples come before an update."""
    position, steps = 0, step - 1
    updates, batch = options.critic_updates + 1, options.global_batch
    for stretch in stretches:
        if steps < stretch.steps:
            updates, batch = stretch.updates, stretch.batch
            break
        position += stretch.steps * stretch.updates * stretch.batch
        steps -= stretch.steps
    return position + (steps * updates + phase) * batch
