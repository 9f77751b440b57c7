"""Methods together with LoRA, sparse attention, two experts, two ranks, `plan` and `export`."""

import json

import pytest
import torch
from diffusers import WanTransformer3DModel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fvtrain import UsageError, train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source
from helpers import (
    MAIN,
    PLAIN_FORM,
    assert_close_logs,
    build,
    flags,
    quick,
    read_log,
    relative_error,
    saved_weights,
    train,
)
from shallow import shallow

METHODS = ["causal_cd", "dmd_gan", "long_tuning"]
LORA = [
    "plugins.lora.rank=2",
    "roles.student={lr=0.01, warmup=0}",
    "run={steps=2, global_batch=2}",
    "plugins.ema.start=0",
]
EXPERTS = "plugins.moe_boundary.boundary=0.875"
SPARSE = "plugins.vsa={sparsity=0.5, tile=[1, 1, 2]}"


def latents_of(source):
    run = open_source(source)
    run.call("setup")
    sampler = sampler_of(run).sampler
    return Request.of(run, ["a red disc moving left"], 0).latents(sampler, sampler.default_schedule)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", METHODS)
def test_with_lora_it_matches_on_two_ranks_and_exports(on_two_ranks, cli, recipe):
    settings = LORA if recipe == "causal_cd" else [*LORA, "run.critic_updates=1"]
    recipe = shallow(recipe)
    train(recipe, "one", *settings)
    on_two_ranks(train, recipe, "two", *settings, "checkpoint.enabled=false")
    assert_close_logs("one", "two")
    assert all(".lora_" in name for name in saved_weights("one") if name.startswith("student"))

    cli("export", "one", "--output", "exported")
    WanTransformer3DModel.from_pretrained("exported/transformer")
    trained = latents_of("one")
    assert relative_error(latents_of("exported"), trained) < 1e-5
    assert relative_error(latents_of(recipe), trained) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("recipe", METHODS)
def test_plan_counts_what_a_real_step_does(cli, recipe):
    same = [PLAIN_FORM, "precision.compute=float32", "run.global_batch=1", "plugins.wan.frames=4"]
    same += [] if recipe == "causal_cd" else ["plugins.rollout.exit_step=0"]
    planned = json.loads(
        cli("plan", shallow(recipe), *flags(quick(*same)), "--gpus", 1, "--json").out
    )
    run = build(shallow(recipe), *same)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        train_step(run)
    assert planned["tflop_per_step_per_sample"] * 1e12 == pytest.approx(
        counter.get_total_flops(), rel=0.03
    )


def test_with_two_experts_the_predictor_needs_only_the_first_to_sample():
    """Its targets come from the second, with that one's own history."""
    recipe = shallow("predictor_v4_stage1")
    run, calls = build(recipe, EXPERTS), []
    torch.manual_seed(0)
    for parameter in run.roles["student_low"].module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    low, sampler = sampler_of(run).student.at(0), sampler_of(run).sampler
    low.role.module.register_forward_hook(lambda _, given, out: calls.append((*given, out)))
    request, dense = Request.of(run, ["a red disc moving left"], 0), build(recipe)
    assert torch.equal(
        request.latents(sampler, "FPPP"), request.latents(sampler_of(dense).sampler, "FPPP")
    )
    assert calls == []

    sample = run.batches(1)[0][0].sample.detach()
    noisy, timesteps, text, answer = calls[-1]
    assert timesteps.unique().tolist() == [625]
    clip, each = torch.cat([sample[:, :, :4], noisy], 2), torch.tensor([0.0] * 4 + [625.0] * 2)
    expected = low(clip, each.expand(4, -1), text, causal=sampler.causal)[:, :, 4:]
    assert relative_error(answer, expected) < 1e-5


@pytest.mark.slow
def test_the_predictor_trains_and_exports_with_two_sparse_experts(cli):
    untrained = "plugins.predictor_v4.init=false"
    train(
        shallow(MAIN),
        "out",
        EXPERTS,
        SPARSE,
        untrained,
        "run={steps=8, global_batch=1, critic_updates=1}",
    )
    last, weights = read_log("out")[-1], saved_weights("out")
    assert min(last[f"{role}_step"] for role in ("student_high", "student_low", "predictor")) > 0
    assert weights["predictor/blocks.0.to_gate_compress.weight"].any()
    cli("export", "out", "--output", "exported")
    assert relative_error(latents_of("exported"), latents_of("out")) < 1e-5


def test_an_expert_that_no_exit_would_train_is_refused():
    with pytest.raises(UsageError, match=r"starves 'student_low'.*freeze it"):
        build(shallow(MAIN), EXPERTS, "plugins.rollout.other_exits.FFFF=0")
