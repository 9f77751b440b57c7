"""The changes to DMD, stacked: under LoRA, on two ranks, across resumes and in `plan`."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fvtrain import train_step
from fvtrain.testing import check_resume
from helpers import (
    PLAIN_FORM,
    assert_close_logs,
    build,
    flags,
    quick,
    read_log,
    saved_weights,
    train,
)
from shallow import one_block
from simulated import on_simulated_gpu
from test_cheap_dmd import CARRIED, GRIDLESS, SHARED
from test_dmd_motion import ANCHOR, FORCING, ONE_NETWORK, PHASED

COMMON = ("plugins.sampler.steps=[1000, 900, 500]", "run.critic_updates=1")
LAYOUT, POWER = "plugins.layout_correction={}", "plugins.ema={width=0.1, start=0}"
STACKS = {
    "carried": [CARRIED, LAYOUT, POWER, "plugins.pdmd={}", "plugins.ida={}"],
    "shared, gridless": [*SHARED, GRIDLESS, LAYOUT, "plugins.dmd.critic_weighting=trigflow"],
    "shared, carried, causal": [*SHARED, CARRIED, GRIDLESS, ANCHOR, *FORCING],
    "phased, two experts": [*PHASED, ANCHOR, *FORCING, CARRIED],
    "phased, one network": [*PHASED, ONE_NETWORK, *SHARED, LAYOUT],
}
STACKS["shared, carried, causal"] += [
    "plugins.sampler.chunk_frames=2",
    "plugins.wan.allow_bidirectional_start=true",
]
each_stack = pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
pytestmark = pytest.mark.slow


@each_stack
def test_it_resumes_exactly_under_lora(stack):
    recipe, overrides = one_block("dmd_lora"), [*COMMON, *stack, "run.global_batch=2"]
    run = check_resume("lora", "out", recipe=recipe, steps=3, overrides=overrides)
    assert run.metrics["dmd_loss"] > 0


@each_stack
def test_two_ranks_that_hand_over_to_one_make_the_same_run(on_two_ranks, stack):
    recipe, settings = one_block("dmd_lora"), [*COMMON, *stack, "run.steps=4"]
    train(recipe, "one", *settings)
    on_two_ranks(train, recipe, "two", *settings, "run.micro_batch=1", stop_after=1)
    on_two_ranks(train, recipe, "two", *settings, stop_after=2, resume=True)
    train(recipe, "two", *settings, resume=True)
    assert_close_logs("one", "two", 1e-3)
    torch.testing.assert_close(saved_weights("two"), saved_weights("one"), atol=5e-4, rtol=0)


@each_stack
def test_the_plan_is_the_mean_cost_of_real_steps(cli, stack):
    same = [*COMMON, *stack, PLAIN_FORM, "precision.compute=float32", "run.global_batch=1"]
    arguments = one_block("dmd"), *flags(quick(*same))
    planned = json.loads(cli("plan", *arguments, "--gpus", 1, "--json").out)
    run, flops = build(one_block("dmd"), *same), {}
    rollout = run.services["rollout"]
    # Carried and gridless rollouts take their exits in turn, and the others draw them.
    while len(flops) < len(rollout.student_exits) or run.step % 6:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            train_step(run)
        flops[rollout.student_exit(run)] = counter.get_total_flops()
    mean = sum(flops.values()) / len(flops)
    assert planned["tflop_per_step_per_sample"] * 1e12 == pytest.approx(mean, rel=0.03)


@each_stack
@on_simulated_gpu
def test_it_runs_on_a_gpu_without_waiting_for_it(stack):
    train(one_block("dmd"), "out", *COMMON, *stack, "run.global_batch=1")
    assert read_log("out")[-1]["dmd_loss"] > 0


def test_the_plan_counts_a_deeper_teachers_passes_at_the_exits_that_take_them(cli):
    teacher = "plugins.wan.roles.teacher.model=fvtrain_plugins:nano/weave_weights"
    recipe, flops = one_block("self_forcing_dmd_economy"), []
    same = [teacher, PLAIN_FORM, "precision.compute=float32", "run.global_batch=1"]
    planned = json.loads(cli("plan", recipe, *flags(quick(*same)), "--gpus", 1, "--json").out)
    run = build(recipe, *same)
    for _ in range(4):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            train_step(run)
        flops.append(counter.get_total_flops())
    assert flops[3] > 1.3 * flops[0]
    assert planned["tflop_per_step_per_sample"] * 1e12 == pytest.approx(sum(flops) / 4, rel=0.03)
