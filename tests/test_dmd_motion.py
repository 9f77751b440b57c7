"""Phased DMD, the first-step anchor and data forcing."""

from itertools import pairwise

import pytest
import torch

from dmd_oracle import STEPS, Oracle, pulled
from fvtrain import UsageError, train_step
from fvtrain_plugins.api import ROLLOUT
from helpers import build, relative_error
from shallow import one_block

PHASED = ("plugins.phased_dmd={}", "plugins.sampler.solver=euler", "plugins.moe_boundary={}")
ONE_NETWORK = "plugins.moe_boundary.roles=['critic']"
ANCHOR = "plugins.first_step_anchor={teacher_steps=6, taken=2, weight=3.0}"
FORCING = ("plugins.data_forcing={}", "plugins.prompts.enabled=false", "plugins.nano_videos={}")
S = STEPS[2] / 1000  # the level of the first step below the boundary


def update_with_exit(oracle, exit_step, phase=-1):
    rollout = oracle.run.get(ROLLOUT)
    assert any(rollout.exit_step(oracle.at(step, phase)) == exit_step for step in range(1, 60))


def expert(oracle, name, sigma):
    side = "_high" if sigma.min() >= 0.875 else "_low"
    return name if name in oracle.models else name + side


def phased_rollout(oracle, exit_step):
    return oracle.on_grid(exit_step, euler=True, role=lambda s: expert(oracle, "student", s))


def noised_handover(oracle, exit_step):
    """The exit's x0, the state at S, and that state noised on to the scoring level."""
    noisy, x = phased_rollout(oracle, exit_step)
    sigma, (t, noise) = STEPS[exit_step] / 1000, oracle.scoring()
    state = (noisy + (S - sigma) * (noisy - x) / sigma).detach()
    a = (1 - t) / (1 - S)
    b = (t**2 - a**2 * S**2).sqrt()
    assert (t > S).all()
    return x, state, a * state + b * noise, b


@pytest.mark.parametrize("split", [[], [ONE_NETWORK]], ids=["two experts", "one network"])
@pytest.mark.parametrize("exit_step", [0, 1, 3])
def test_phased_dmd_scores_a_high_step_on_the_state_that_it_hands_over(split, exit_step):
    oracle = Oracle(*PHASED, *split)
    update_with_exit(oracle, exit_step)
    teacher = expert(oracle, "teacher", oracle.scoring()[0])
    if exit_step < 2:
        x, _, noisy, _ = noised_handover(oracle, exit_step)
        direction, _ = oracle.direction(x, noisy, critic="critic_high", teacher=teacher)
    else:
        _, x = phased_rollout(oracle, exit_step)
        direction, _ = oracle.direction(x, critic="critic_low", teacher=teacher)
    oracle.assert_matches(dmd_loss=pulled(x, direction))


def test_the_high_critic_is_fitted_to_the_handed_over_state():
    oracle = Oracle(*PHASED)
    assert oracle.run.get(ROLLOUT).exits == [1, 3]
    update_with_exit(oracle, 1, phase=0)
    (_, state, noisy, b), (t, noise) = noised_handover(oracle, 1), oracle.scoring()
    target = -state / (1 - S) + noise * (t + (1 - t) * S**2 / (1 - S) ** 2) / b
    errors = oracle.velocity("critic_high", noisy, t) - target
    oracle.assert_matches(critic_loss=errors.square().mean())


def test_the_best_fit_to_that_target_is_the_true_velocity(monkeypatch):
    """For Gaussian data of variance 4, both are linear in the noisy state."""
    oracle = Oracle(
        *PHASED,
        ONE_NETWORK,
        "run.global_batch=96",
        "plugins.dmd.max_timestep=750",
        "plugins.moe_boundary.boundary=0.7",
    )
    update_with_exit(oracle, 1, phase=0)
    torch.manual_seed(0)
    state = torch.randn(96, 12, 6, 4, 4) * (4 * (1 - S) ** 2 + S**2) ** 0.5
    monkeypatch.setattr(oracle.run.get(ROLLOUT), "handed_over", lambda *_: state)
    scoring = oracle.run.services["dmd"]._scoring(oracle.batch)
    rows, t = scoring.noising.timesteps == 750, 0.75
    noisy, target = scoring.noisy[rows], scoring.target[rows]
    slope = (noisy * target).sum() / noisy.square().sum()
    assert slope.item() == pytest.approx((t - 4 * (1 - t)) / (4 * (1 - t) ** 2 + t**2), abs=0.03)


def test_the_anchor_regresses_the_first_step_on_the_teachers_path():
    oracle = Oracle(ANCHOR)
    assert oracle.run.get(ROLLOUT).student_exits == [1, 2, 3]
    update_with_exit(oracle, 2)
    z = start = oracle.normal("noise.0")
    sigmas = [oracle.levels(5000 * share / (1 + 4 * share)) for share in (1, 5 / 6, 4 / 6)]
    for sigma, then in pairwise(sigmas):
        z = z + (then - sigma) * oracle.velocity("teacher", z, sigma)
    errors = oracle.velocity("student", start, sigmas[0]) - (start - z) / (1 - sigmas[-1])
    _, x = oracle.on_grid(2)
    oracle.assert_matches(
        dmd_loss=pulled(x, oracle.direction(x)[0]), anchor_loss=3 * errors.square().mean()
    )


@pytest.mark.parametrize(("exit_step", "learning"), [(1, "student_high"), (3, "student_low")])
def test_the_anchor_comes_only_with_its_own_experts_updates(exit_step, learning):
    oracle = Oracle(ANCHOR, "plugins.moe_boundary={}", "plugins.rollout.exit_weights=[1, 1, 0, 1]")
    update_with_exit(oracle, exit_step)
    run = oracle.run
    run.step -= 1
    train_step(run)
    assert ("anchor_loss" in run.metrics) == (learning == "student_high")
    assert [name for name in ("student_high", "student_low") if run.roles[name].updates] == [
        learning
    ]


def test_data_forcing_shows_the_teacher_alone_a_clip():
    oracle = Oracle(*FORCING, "plugins.data_forcing.share=1", "plugins.rollout.exit_step=1")
    batch = oracle.at(1)
    (_, x), (sigma, noise) = oracle.on_grid(1), oracle.scoring()
    direction, _ = oracle.direction(x, shown=(1 - sigma) * batch.data["latents"] + sigma * noise)
    oracle.assert_matches(dmd_loss=pulled(x, direction))
    oracle.at(1, phase=0)
    oracle.assert_matches(critic_loss=oracle.critic_errors(oracle.on_grid(1)[1]).mean())


def test_data_forcing_takes_its_share_of_the_updates():
    oracle = Oracle(*FORCING, "plugins.data_forcing.share=0.25", "plugins.rollout.exit_step=0")
    scorings = [oracle.run.services["dmd"]._scoring(oracle.at(step)) for step in range(1, 101)]
    assert 15 <= sum(each.teacher_noisy is not each.noisy for each in scorings) <= 35


def test_beside_a_gan_on_the_teacher_it_is_still_the_clip_that_dmd_scores():
    settings = *FORCING, "plugins.data_forcing.share=1", "plugins.rollout.exit_step=1"
    gan = "plugins.gan={backbone='teacher', layers=[0], channels=16}"
    losses = []
    for run in (build(one_block("dmd"), *settings, *more) for more in ([], [gan])):
        losses.append(run.call("student_loss", batch=run.batches(1)[-1][0])[0]["dmd_loss"])
    assert relative_error(*losses) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "overrides", "cause"),
    [
        ("dmd", PHASED[:1], r"needs two critics.*moe_boundary.roles = \['critic'\]"),
        ("dmd", [*PHASED, "plugins.moe_boundary.boundary=0.7"], "a fixed timestep below the"),
        ("dmd", [*PHASED, "plugins.dmd.max_timestep=757"], "starves 'critic_high'"),
        ("dmd", [*PHASED, "plugins.phased_dmd.margin=0.9"], "leaves no timestep above 757"),
        ("dmd", [ANCHOR, "plugins.sampler.steps=1"], "has no exit at the steps"),
        ("dmd", [ANCHOR, "plugins.moe_boundary.train='low'"], "to learn at a later step too"),
        ("dmd", ["plugins.first_step_anchor.taken=30"], "taken must be below teacher_steps"),
        ("dmd", FORCING[:1], "'data_forcing'.* needs 'latents'"),
        ("long_tuning", [ANCHOR], "cannot go with plugins.long_tuning"),
        ("long_tuning", FORCING, "cannot go with plugins.long_tuning"),
    ],
)
def test_what_cannot_work_is_refused(recipe, overrides, cause):
    with pytest.raises(UsageError, match=cause):
        build(one_block(recipe), *overrides)
