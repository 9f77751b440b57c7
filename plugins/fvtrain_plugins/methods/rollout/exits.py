"""Works out where a recipe's rollouts may stop.

An exit is an index into a list of schedules: the trained one cut off after each step, and then
those of `other_exits`. A list of exits holds each as many times as its weight.
"""

from fvtrain import Batch, Run, UsageError
from fvtrain_plugins.api import PREDICTOR, ROLLOUT, Schedule, sampler_of
from fvtrain_plugins.methods.rollout.options import RolloutOptions


def exits_of(run: Run, options: RolloutOptions) -> tuple[list[Schedule], list[int]]:
    sampler, predictor = sampler_of(run).sampler, run.find(PREDICTOR)
    schedules = [sampler.trained_schedule.until(step) for step in range(len(sampler.timesteps))]
    only_predictor_learns = predictor is not None and not predictor.trains_full
    steps = sampler.trained_schedule.steps
    if only_predictor_learns:
        steps = [step for step in steps if schedules[step].ends_in_prediction]
    exits = _exits_at_steps(run, options, steps)
    for schedule, weight in _other_exits(run, options, only_predictor_learns):
        exits += [len(schedules)] * weight
        schedules.append(schedule)
    if not exits:
        raise run.recipe.error(run.key_of(ROLLOUT, "exit_weights"), "leaves no exit that learns")
    return schedules, exits


def updates_before(batch: Batch) -> int:
    """Count the earlier updates of the same kind, which is what exits in turn go by."""
    if batch.is_student:
        return batch.step - 1
    return (batch.step - 1) * batch.run.settings.run.critic_updates + batch.phase


def _exits_at_steps(run: Run, options: RolloutOptions, steps: list[int]) -> list[int]:
    count, weights_key = len(sampler_of(run).timesteps), run.key_of(ROLLOUT, "exit_weights")
    if options.exit_step is not None:
        if options.exit_step not in steps:
            raise run.recipe.error(run.key_of(ROLLOUT, "exit_step"), f"must be in {steps}")
        run.note_unused(weights_key, "exit_step is set")
        return [options.exit_step]
    weights = options.exit_weights or [1] * count
    if len(weights) != count:
        raise run.recipe.error(weights_key, f"needs an entry for each of the {count} steps")
    equal_where_used = len({weights[step] for step in steps}) == 1 and len({*weights}) > 1
    if equal_where_used and not any(options.other_exits.values()):
        run.note_unused(weights_key, f"the only exits are the steps {steps}")
    return [step for step in steps for _ in range(weights[step])]


def _other_exits(
    run: Run, options: RolloutOptions, only_predictor_learns: bool
) -> list[tuple[Schedule, int]]:
    if options.exit_step is not None:
        run.note_unused(run.key_of(ROLLOUT, "other_exits"), "exit_step is set")
        return []
    exits = []
    for text, weight in options.other_exits.items():
        if not weight:
            continue
        key = run.key_of(ROLLOUT, "other_exits", text)
        try:
            schedule = sampler_of(run).sampler.parse(text)
        except UsageError as error:
            raise run.recipe.error(key, str(error)) from None
        if only_predictor_learns and not schedule.ends_in_prediction:
            raise run.recipe.error(key, "ends in a step of Full, which is frozen")
        exits.append((schedule, weight))
    return exits
