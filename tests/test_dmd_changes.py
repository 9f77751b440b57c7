"""The hook `dmd_direction`, paired weights, and their users PDMD and IDA."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from fvtrain import Run, UsageError, load_recipe, local, train_step
from fvtrain.testing import check_resume
from fvtrain_plugins.api import DMD, dmd_direction
from fvtrain_plugins.methods import pdmd
from helpers import (
    assert_close_logs,
    build,
    identical,
    quick,
    read_log,
    relative_error,
    saved_weights,
    snapshot,
    train,
)
from shallow import one_block
from simulated import on_simulated_gpu

PDMD, IDA = "plugins.pdmd={}", "plugins.ida={}"
INTERVAL = "plugins.guidance_interval.timesteps=[0, 600]"
BOTH = (PDMD, IDA, "run={steps=2, critic_updates=1}")


class Bystander:
    @dmd_direction.impl
    def look(self, direction, sample):
        self.seen = direction, sample


class Broadcasts:
    @dmd_direction.impl
    def mean(self, direction):
        return direction.mean(0)


def with_plugin(recipe, plugin):
    loaded = load_recipe(one_block(recipe), quick())
    loaded.classes["mine"] = plugin
    loaded.merge({"plugins": {"mine": {}}}, "test", Path.cwd())
    run = Run(loaded)
    run.call("setup")
    return run


def gradient_and_scores(*overrides):
    """The gradient that each sample gets, and the x0 of the bare modules, flat and in fp64."""
    run = build(one_block("dmd"), "plugins.dmd.guidance=3", *overrides)
    critic, teacher = run.roles["critic"].module, run.roles["teacher"].module
    critic.proj_out.weight.data *= 1.2  # it starts as the teacher
    batch = run.batches(1)[-1][0]
    (terms,) = run.call("student_loss", batch=batch)
    (gradient,) = torch.autograd.grad(terms["dmd_loss"], batch.sample)
    noise, timesteps, _ = run.get(DMD).noising(batch)
    x, text, sigma = batch.sample.detach(), batch.data["text"], timesteps.view(-1, 1, 1, 1, 1) / 1e3
    noisy = (1 - sigma) * x + sigma * noise
    with torch.no_grad():
        calls = [(critic, text), (teacher, text), (teacher, 0 * text)]
        fake, cond, uncond = (noisy - sigma * model(noisy, timesteps, t) for model, t in calls)
    tensors = gradient * x.numel(), x, fake, uncond + 3 * (cond - uncond), cond
    return *(tensor.flatten(1).double() for tensor in tensors), timesteps[:, None]


def across(vectors, others):
    """What is left of each vector after its least-squares fit by the other."""
    fit = torch.linalg.lstsq(others[..., None], vectors[..., None]).solution
    return vectors - others * fit[:, 0]


def test_pdmd_is_the_papers_projection():
    gradient, x, fake, real, _, _ = gradient_and_scores(PDMD)
    normaliser = (x - real).abs().mean(1, keepdim=True)
    assert relative_error(gradient, across(fake - real, x - fake) / normaliser) < 1e-4
    assert relative_error(gradient, (fake - real) / normaliser) > 0.02


@pytest.mark.parametrize("together", ["true", "false"])
def test_changes_stack_in_recipe_order(together):
    setting = f"plugins.dmd.batch_guidance={together}"
    gradient, x, fake, real, cond, timesteps = gradient_and_scores(setting, INTERVAL, PDMD)
    assert 0 < (timesteps > 600).sum() < len(timesteps)
    normaliser, teacher = (x - real).abs().mean(1, keepdim=True), real.where(timesteps <= 600, cond)
    assert relative_error(gradient, across(fake - teacher, x - fake) / normaliser) < 1e-4

    other_order, *_ = gradient_and_scores(setting, PDMD, INTERVAL)
    expected = (across(fake - real, x - fake) + real - teacher) / normaliser
    assert relative_error(other_order, expected) < 1e-4 < relative_error(other_order, gradient) / 10


def test_a_plugin_that_returns_nothing_changes_nothing():
    plain, watched = build(one_block("dmd")), with_plugin("dmd", Bystander)
    for run in (plain, watched):
        train_step(run)
    assert watched.metrics["dmd_loss"] == plain.metrics["dmd_loss"]
    assert not any(tensor.requires_grad for tensor in watched.plugins["mine"].instance.seen)


def test_a_given_frame_is_no_part_of_the_direction():
    run = with_plugin("i2v_dmd", Bystander)
    batch = run.batches(1)[-1][0]
    run.call("student_loss", batch=batch)
    assert torch.equal(run.plugins["mine"].instance.seen[1], batch.sample[:, :, 1:])


def test_a_direction_of_another_shape_is_refused():
    with pytest.raises(UsageError, match=r"'mine': dmd_direction must return a tensor of \[4, 12"):
        train_step(with_plugin("dmd", Broadcasts))


def test_a_change_that_nothing_would_call_is_refused():
    with pytest.raises(UsageError, match="'mine' changes dmd_direction, but the recipe has no DMD"):
        with_plugin("finetune", Bystander)


def test_pdmd_is_short_and_has_no_private_name():
    source = inspect.getsource(pdmd)
    assert len(source.splitlines()) < 25 and not re.search(r"\b_\w", source)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("dmd", []),
        ("dmd_lora", []),
        ("dmd_lora", ["plugins.lora.share_base=false"]),
        ("dmd_vsa", []),
        ("moe_dmd", ["plugins.lora.roles=['student', 'critic']"]),
    ],
)
def test_ida_moves_the_critic_towards_the_student_that_learned(recipe, overrides):
    plain, aligned = (
        build(one_block(recipe), "run.critic_updates=1", *overrides, *ida) for ida in ([], [IDA])
    )
    for run in (plain, aligned):
        train_step(run)
    for name in (name for name in plain.roles if name.startswith("critic")):
        student = plain.roles[name.replace("critic", "student")]
        expected = snapshot(plain.roles[name].parameters)
        for key in expected if student.updates else ():
            theirs = student.parameters[key.replace("critic", "student")]
            expected[key] = 0.97 * expected[key] + 0.03 * theirs
        torch.testing.assert_close(aligned.roles[name].parameters, expected, atol=1e-7, rtol=1e-6)
        assert identical(plain.roles[name].parameters, expected) != bool(student.updates)
        assert identical(aligned.roles[student.name].parameters, student.parameters)


@pytest.mark.parametrize(
    ("recipe", "override", "cause"),
    [
        ("dmd", "plugins.lora.roles=['student']", "'critic' trains no blocks.0.attn1.to_q.lora_A"),
        ("dmd", "plugins.lora.roles=['critic']", "a LoRA on both or on neither"),
        ("moe_dmd", "plugins.moe_boundary.roles=['student', 'teacher']", "only one of them is"),
        ("predictor_v4_only", "run.steps=1", "'student' does not learn"),
    ],
)
def test_weights_that_do_not_pair_are_refused(recipe, override, cause):
    with pytest.raises(UsageError, match=cause):
        build(one_block(recipe), IDA, override)


@pytest.mark.slow
def test_both_resume_exactly_under_lora():
    overrides = [PDMD, "run.critic_updates=1"]
    run = check_resume("ida", "out", recipe=one_block("dmd_lora"), steps=2, overrides=overrides)
    assert run.metrics["dmd_loss"] > 0


@pytest.mark.slow
def test_both_give_the_same_run_when_sharded(on_two_ranks):
    train(one_block("dmd_lora"), "one", *BOTH)
    on_two_ranks(train, one_block("dmd_lora"), "two", *BOTH, "parallel.shard=2")
    assert_close_logs("one", "two")
    torch.testing.assert_close(saved_weights("two"), saved_weights("one"), atol=2e-4, rtol=0)


@on_simulated_gpu
def test_both_run_on_a_gpu_without_waiting_for_it():
    train(one_block("dmd"), "out", *BOTH, "run.global_batch=2")
    assert read_log("out")[-1]["dmd_loss"] > 0


@on_simulated_gpu
def test_ida_reaches_an_offloaded_critic():
    run = build(one_block("dmd"), "plugins.ida.decay=0.5", "roles.critic.offload=true")
    student, critic = (
        local(run.roles[name].parameters["proj_out.weight"]) for name in ("student", "critic")
    )
    before = critic.clone()
    student *= 3
    run.call("after_optimizer", role=run.roles["student"])
    assert student.device != critic.device
    torch.testing.assert_close(critic, 2 * before)
