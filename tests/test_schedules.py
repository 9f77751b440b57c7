"""Schedules that skip steps or treat the first chunk apart, and sampling with no context pass."""

import pytest
import torch

from fvtrain import UsageError
from fvtrain_plugins.api import Cache, Schedule, sampler_of
from fvtrain_plugins.sampling.request import Request
from helpers import MAIN, assert_close_logs, assert_same_run, build, relative_error, train
from shallow import shallow

FORCING, NO_CONTEXT = shallow("self_forcing_dmd"), "plugins.sampler.context_pass=false"
TIMESTEPS = [1000, 937.5, 2500 / 3, 625]


@torch.no_grad()
def by_hand(run, request, chunks, context_pass):
    """`chunks` lists the steps that each takes."""
    model, cache, made = run.roles["student"].module, Cache(sampler_of(run).causal), []
    for number, steps in enumerate(chunks):
        x0 = 0
        for step in steps:
            sigma = TIMESTEPS[step] / 1000
            noise = request.noise(f"noise.{step}")[:, :, 2 * number : 2 * number + 2]
            noisy = (1 - sigma) * x0 + sigma * noise
            x0 = noisy - sigma * model(
                noisy, torch.tensor([1000.0 * sigma]), request.text, cache=cache
            )
        if context_pass:
            model(x0, torch.zeros(1), request.text, cache=cache)
        cache.append(cache.take_features().layers)
        made.append(x0)
    return torch.cat(made, dim=2)


@pytest.mark.parametrize("context_pass", [True, False])
@pytest.mark.parametrize(
    ("schedule", "first", "later"),
    [("F--F", [0, 3], [0, 3]), ("FFFF/F-F", [0, 1, 2, 3], [0, 2]), ("F-/F-FF", [0], [0, 2, 3])],
)
def test_the_sampler_takes_the_steps_that_the_letters_name(schedule, first, later, context_pass):
    run = build(FORCING, f"plugins.sampler.context_pass={str(context_pass).lower()}")
    request = Request.of(run, ["a red ring moving up"], 0)
    expected = by_hand(run, request, [first, later, later], context_pass)
    assert relative_error(request.latents(sampler_of(run).sampler, schedule), expected) < 1e-5


@pytest.mark.parametrize("text", ["", "-F", "F/", "F/P", "F/F/F", "F---F", "f", "F F"])
def test_a_malformed_schedule_is_refused(text):
    with pytest.raises(UsageError, match="must be F, then"):
        Schedule.parse(text, 4)


def test_training_exits_only_at_steps_that_are_taken():
    run = build(FORCING, "plugins.sampler.schedule=F-FF/F--F", "plugins.rollout.other_exits={FF=1}")
    drawn = {str(run.services["rollout"].schedule(run.batches(n)[-1][0])) for n in range(1, 40)}
    assert drawn == {"F", "F-F/F", "F-FF/F--F", "FF"}


@pytest.mark.parametrize(
    ("recipe", "override", "expected"),
    [
        ("self_forcing_dmd", "plugins.sampler.schedule=FP", "needs a Predictor"),
        (
            "self_forcing_dmd",
            "plugins.sampler={context_pass=false, context_noise=5}",
            "no context_noise",
        ),
        ("self_forcing_dmd", "plugins.rollout.exit_weights=[0, 0, 0, 0]", "leaves no exit"),
        ("self_forcing_dmd", "plugins.rollout.other_exits={FFFFF=1}", "at most the model's 4"),
        ("dmd", NO_CONTEXT, "needs chunk_frames"),
        ("predictor_v4_only", "plugins.rollout.other_exits={FFFF=1}", "which is frozen"),
    ],
)
def test_what_cannot_be_trained_is_refused(recipe, override, expected):
    with pytest.raises(UsageError, match=expected):
        build(recipe, override)


MIXED = [
    "run={steps=2, critic_updates=4, global_batch=2}",
    "plugins.sampler.schedule=FFFP/FP-P",
    "plugins.rollout.other_exits={FFFF=0, F--F=1, F-P=1}",
    "plugins.predictor_v4.regression=1",
]


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], [NO_CONTEXT]], ids=["context pass", "none"])
def test_a_mixed_run_is_the_same_resumed_unbatched_and_on_two_ranks(on_two_ranks, more):
    recipe = shallow(MAIN)
    train(recipe, "whole", *MIXED, *more)
    train(recipe, "parts", *MIXED, *more, stop_after=1)
    train(recipe, "parts", *MIXED, *more, resume=True)
    assert_same_run("whole", "parts")
    unsaved = [*MIXED, *more, "checkpoint.enabled=false"]
    train(recipe, "unbatched", *unsaved, "plugins.rollout.batch_critic=false")
    assert_close_logs("whole", "unbatched", 1e-3)
    on_two_ranks(train, recipe, "two", *unsaved)
    assert_close_logs("whole", "two", 1e-3)
