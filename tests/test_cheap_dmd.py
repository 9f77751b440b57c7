"""Shared, carried and gridless rollouts, the layout correction and the power EMA."""

import math

import pytest
import torch

from causal_oracle import stock_copy, teacher_forced
from dmd_oracle import STEPS, Oracle, pulled
from fvtrain import UsageError, hookimpl, train_step
from fvtrain_plugins.api import ROLLOUT, condition_of, critic_of
from fvtrain_plugins.testing import train_on_nano
from helpers import MAIN, build, relative_error, train
from shallow import one_block

SHARED = ("plugins.dmd.share_rollout=true", "run.critic_updates=0")
CARRIED, GRIDLESS = "plugins.rollout.start=carried", "plugins.rollout.random_shift=5.0"
LAYOUT = "plugins.layout_correction.grid=[2, 1]"


def student_calls(run):
    """The timesteps of each call of the student."""
    calls = []
    run.roles["student"].module.register_forward_pre_hook(
        lambda _, inputs: calls.append(round(inputs[1][0].item()))
    )
    return calls


def test_a_shared_update_fits_the_critic_on_the_pass_that_scores_the_sample():
    oracle, calls = Oracle(*SHARED, "plugins.rollout.exit_step=2"), []
    oracle.run.roles["critic"].module.register_forward_pre_hook(lambda *_: calls.append(1))
    oracle.at(1)
    _, x = oracle.on_grid(2)
    oracle.assert_matches(
        critic_loss=oracle.critic_errors(x).mean(), dmd_loss=pulled(x, oracle.direction(x)[0])
    )
    assert calls == [1]


def test_a_shared_step_updates_both_roles_on_schedule():
    run = train(one_block("dmd"), "out", *SHARED, "roles.critic.schedule=linear")
    assert run.roles["critic"].updates == run.roles["student"].updates == 3
    assert run.roles["critic"].schedule_updates == 3


class ThroughTheCritic:
    @hookimpl
    def student_loss(self, run, batch):
        timesteps = torch.full((len(batch),), 500.0)
        return {"mine": critic_of(run).at(500)(batch.sample, timesteps, condition_of(batch)).mean()}


def test_a_loss_that_would_train_the_shared_critic_is_refused():
    with pytest.raises(UsageError, match="no other loss may call the critic with gradient"):
        train_on_nano(ThroughTheCritic, "out", recipe=one_block("dmd"), overrides=SHARED)


def test_the_critics_errors_can_be_weighted_by_level():
    oracle = Oracle("plugins.dmd.critic_weighting=trigflow", "plugins.rollout.exit_step=1")
    oracle.at(1, phase=0)
    sigma, _ = oracle.scoring()
    weighted = oracle.critic_errors(oracle.on_grid(1)[1]) * (sigma**2 + (1 - sigma) ** 2)
    oracle.assert_matches(critic_loss=weighted.mean())


def test_scoring_at_the_timestep_0_has_no_gradient_and_no_nan():
    run = build(one_block("dmd"), "plugins.dmd={min_timestep=0, max_timestep=0}")
    train_step(run)
    assert run.metrics["dmd_loss"] == 0


@pytest.mark.parametrize("solver", ["renoise", "euler"])
def test_a_carried_rollout_takes_one_step_in_each_update(solver):
    oracle = Oracle(CARRIED, f"plugins.sampler.solver={solver}")
    calls, prompts = student_calls(oracle.run), []
    for step in range(1, 7):
        index, batch = (step - 1) % 4, oracle.at(step)
        noisy = oracle.normal("noise.0") if index == 0 else noisy  # noqa: F821
        sigma, then = oracle.levels(STEPS[index]), oracle.levels([*STEPS, 0][index + 1])
        x = oracle.x0("student", noisy, sigma)
        oracle.assert_matches(dmd_loss=pulled(x, oracle.direction(x)[0]))
        noise = oracle.normal(f"noise.{index + 1}")
        noise = noise if solver == "renoise" else (noisy - (1 - sigma) * x) / sigma
        noisy = ((1 - then) * x + then * noise).detach()
        prompts.append(tuple(batch.data["prompts"]))
    assert calls == [*STEPS, *STEPS[:2]]
    assert len({*prompts[:4]}) == len({*prompts[4:]}) == 1 and prompts[0] != prompts[4]


def test_a_carried_causal_step_sees_its_own_earlier_chunks():
    run = build(one_block("self_forcing_dmd"), CARRIED, "plugins.layout_correction={}")
    train_step(run)
    run.step, student = 2, run.roles["student"].module
    batch, model = run.batches(2)[-1][0], stock_copy(student)
    noisy, timesteps = run.get(ROLLOUT).exit_input(batch)
    assert timesteps.tolist() == [937.5] * 4
    history, text = batch.sample.detach(), batch.data["text"]
    expected = noisy - 0.9375 * teacher_forced(model, noisy, timesteps, text, history, 2)
    assert relative_error(batch.sample, expected) < 1e-5


@pytest.mark.parametrize("updates", [1, 2, 3, 4])
def test_critic_and_student_each_meet_every_exit_in_turn(updates):
    run = build(
        one_block("dmd"), CARRIED, "plugins.sampler.steps=4", f"run.critic_updates={updates}"
    )
    calls = student_calls(run)
    for _ in range(4):
        train_step(run)
    assert calls[updates :: updates + 1] == [1000, 750, 500, 250]
    del calls[updates :: updates + 1]
    assert calls == [1000, 750, 500, 250] * updates


def test_a_carried_rollout_walks_through_steps_that_are_no_exits():
    weights = "plugins.rollout.exit_weights=[0, 1, 0, 1]"
    run = build(one_block("dmd"), *SHARED, CARRIED, "plugins.sampler.steps=4", weights)
    calls, lengths = student_calls(run), []
    for _ in range(3):
        train_step(run)
        lengths.append(len(calls))
    assert calls == [1000, 750, 500, 250, 1000, 750] and lengths == [2, 4, 6]


def test_a_state_that_is_not_finite_is_not_carried_on():
    run = build(one_block("dmd"), *SHARED, CARRIED, "run.skip_nonfinite=1")
    spoil = run.roles["student"].module.register_forward_hook(lambda _, __, out: out * math.nan)
    train_step(run)
    spoil.remove()
    calls = student_calls(run)
    train_step(run)
    assert run.skipped_updates == 1 and calls == [1000, 757]
    assert math.isfinite(run.metrics["dmd_loss"])


class ShortSecondUpdate:
    @hookimpl
    def update_size(self, number):
        return 3 if number == 1 else None

    @hookimpl
    def on_start(self, run):
        self.calls = student_calls(run)


def test_after_a_short_update_the_walk_starts_from_noise():
    settings = [*SHARED, CARRIED, "plugins.sampler.steps=3"]
    run = train_on_nano(
        ShortSecondUpdate, "out", recipe=one_block("dmd"), steps=5, overrides=settings
    )
    calls = run.plugins["ShortSecondUpdate"].instance.calls
    assert calls == [1000, *(1000, 667), *(1000, 667, 333), 1000, 667]


def test_a_resume_with_another_batch_makes_the_states_again():
    settings = [*SHARED, CARRIED, "run.steps=2"]
    train(one_block("dmd"), "out", *settings, stop_after=1)
    run = train(
        one_block("dmd"), "out", *settings, "run.global_batch=2", resume=True, allow_changes=True
    )
    assert run.metrics["perf/role/student/forward_calls"] == 2


def random_levels(oracle, count):
    levels = [oracle.levels(1000)]
    for step in range(1, count):
        share = 1 - torch.tensor(oracle.batch.uniform(f"timestep.{step}")).double()
        levels.append(torch.minimum(levels[-1], oracle.levels(5000 * share / (1 + 4 * share))))
    return levels


@pytest.mark.parametrize("solver", ["renoise", "euler"])
def test_a_gridless_rollout_draws_falling_levels_and_takes_its_lengths_in_turn(solver):
    oracle = Oracle(GRIDLESS, f"plugins.sampler.solver={solver}")
    for step, length in enumerate([1, 2, 3, 4, 1], 1):
        oracle.at(step)
        levels = random_levels(oracle, length)
        assert length == 1 or len(levels[-1].unique()) == 3
        _, x = oracle.rollout(levels, euler=solver == "euler")
        oracle.assert_matches(dmd_loss=pulled(x, oracle.direction(x)[0]))


def test_gridless_critic_rollouts_are_the_same_when_joined():
    samples = []
    for joined in ("true", "false"):
        settings = GRIDLESS, "run.critic_updates=3", f"plugins.rollout.batch_critic={joined}"
        run = build(one_block("self_forcing_dmd"), *settings)
        run.step = 2
        samples.append(torch.cat([update[0].sample for update in run.batches(2)[:-1]]))
    assert relative_error(*samples) < 1e-5


def layout_correction(oracle, x, noisy, sigma, limit):
    g, omega = oracle.direction(x)
    difference = (x - oracle.x0("teacher", noisy, sigma)).detach()
    delta = torch.zeros_like(difference)
    for rows in (slice(0, 2), slice(2, 4)):
        delta[:, :, :, rows] = difference[:, :, :, rows].mean((2, 3, 4), keepdim=True) / omega
    shares = []
    for row in range(len(x)):
        shares.append(min(1, limit * g[row].norm() / delta[row].norm()))
        delta[row] *= shares[-1] * (sigma[row].item() < 0.9)
    return g + delta, shares


@pytest.mark.parametrize(("limit", "shrinks"), [(0.02, True), (50, False)])
def test_the_layout_correction_pulls_cells_towards_the_teachers(limit, shrinks):
    oracle = Oracle(
        LAYOUT, f"plugins.layout_correction.limit={limit}", "plugins.rollout.exit_step=2"
    )
    oracle.at(1)
    noisy, x = oracle.on_grid(2)
    direction, shares = layout_correction(oracle, x, noisy, oracle.levels(600), limit)
    assert all((share < 1) == shrinks for share in shares)
    assert relative_error(direction, oracle.direction(x)[0]) > 0.01
    oracle.assert_matches(dmd_loss=pulled(x, direction))


def test_with_no_grid_only_the_samples_below_the_level_are_corrected():
    oracle = Oracle(LAYOUT, GRIDLESS)
    for step in range(2, 100, 4):
        oracle.at(step)
        levels = random_levels(oracle, 2)
        if 0 < (levels[1] < 0.9).sum() < 3:
            break
    noisy, x = oracle.rollout(levels)
    oracle.assert_matches(
        dmd_loss=pulled(x, layout_correction(oracle, x, noisy, levels[1], 0.5)[0])
    )


@pytest.mark.parametrize(("exit_step", "passes"), [(0, 1), (1, 1), (2, 2)])
def test_an_early_exit_takes_no_more_of_the_teacher(exit_step, passes):
    oracle, calls = Oracle(LAYOUT, f"plugins.rollout.exit_step={exit_step}"), []
    oracle.run.roles["teacher"].module.register_forward_pre_hook(lambda *_: calls.append(1))
    train_step(oracle.run)
    assert len(calls) == passes


@pytest.mark.parametrize("start", [0, 2])
def test_the_power_average_weights_update_t_by_t_to_the_gamma(start):
    run = build(one_block("dmd"), *SHARED, f"plugins.ema={{width=0.1, start={start}}}")
    student, history = run.roles["student"], []
    weight = student.parameters["proj_out.weight"]
    for update in range(1, 31):
        student.updates = update
        history.append(weight.data.normal_().double())
        run.call("after_optimizer", role=student)
    # Each update's share is the integral of t^γ over its span. The paper gives γ = 6.94.
    shares = torch.linspace(0, 1, 31 - start).double().pow(7.94).diff()
    expected = torch.einsum("t,tij->ij", shares, torch.stack(history[start:]))
    assert relative_error(run.services["ema"].averages[student]["proj_out.weight"], expected) < 1e-3


@pytest.mark.parametrize(
    ("recipe", "overrides", "cause"),
    [
        ("dmd", SHARED[:1], "run.critic_updates: must be 0 with plugins.dmd.share_rollout"),
        ("dmd", SHARED[1:], "run.critic_updates: must be above 0"),
        ("dmd_gan", SHARED, "run.critic_updates: must be above 0"),
        ("dmd", [CARRIED, "plugins.rollout.reuse=2"], "must be 1 for carried rollouts"),
        ("dmd", [CARRIED, "plugins.rollout.exit_weights=[1, 2]"], "takes each exit once"),
        (MAIN, [GRIDLESS], "random_shift needs the same steps in every chunk, and no Predictor"),
        (MAIN, [LAYOUT], "layout_correction needs the same steps in every chunk"),
        ("long_tuning", [CARRIED], "'carried' cannot go with plugins.long_tuning"),
        ("moe_dmd", [GRIDLESS], "needs a student of one network"),
        ("dmd", ["plugins.layout_correction.below=700"], "is above none of the sampler's steps"),
    ],
)
def test_what_cannot_work_is_refused(recipe, overrides, cause):
    with pytest.raises(UsageError, match=cause):
        build(one_block(recipe), *overrides)
