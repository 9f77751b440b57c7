"""The designs `finisher` and `refiner`, against Full's own forward and formulas written out."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import layer_norm, unfold

from fvtrain import train_step
from fvtrain_plugins.api import Cache, sampler_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.weights.files import read_metadata
from helpers import (
    MAIN,
    REFINER,
    V4,
    build,
    flags,
    quick,
    read_log,
    relative_error,
    slope_along_gradient,
    train,
)
from released.commands import sample_of
from shallow import shallow

STAGE1, ONE_CHUNK = "predictor_v4_stage1", "plugins.wan.frames=2"
SHAPE = (12, 2, 4, 4)


def fulls_x0(run, noisy, timestep, text):
    """With no history, a chunk is a bidirectional video."""
    velocity = run.roles["student"].module(noisy, torch.full((len(noisy),), timestep), text)
    return noisy - timestep / 1000 * velocity


@pytest.mark.parametrize("design", ["finisher", "refiner"])
@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
def test_with_all_blocks_it_starts_as_fulls_last_step_and_stage_one_is_the_formula(design, share):
    options = f'plugins.predictor_v4={{design="{design}", noise_share={share}}}'
    run = build(shallow(STAGE1), ONE_CHUNK, options)
    batch = run.batches(1)[0][0]
    text, noise = batch.data["text"], batch.normal("noise.0", SHAPE)
    with torch.no_grad():
        estimates = [fulls_x0(run, noise, 1000.0, text)]
        for _ in range(3):
            noisy = 0.375 * estimates[-1] + 0.625 * share * noise
            estimates.append(fulls_x0(run, noisy, 625.0, text))
        made = sampler_of(run).sampler.generate(text, lambda p: batch.normal(p, SHAPE), "FPPP")
    assert relative_error(made, estimates[3]) < 1e-5

    errors = [
        (((each - estimates[1]) ** 2).mean((1, 2, 3, 4)) + 0.03**2).sqrt().mean() - 0.03
        for each in estimates[1:]
    ]
    train_step(run)
    expected = (0.3 * errors[0] + 0.3 * errors[1] + errors[2]) / 1.6
    assert run.metrics["predictor_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_it_reads_fulls_history_and_after_a_later_f_takes_an_euler_step():
    run = build(shallow(STAGE1), "plugins.predictor_v4.noise_share=1")
    sampler, request = sampler_of(run).sampler, Request.of(run, ["a red ring moving up"], 0)
    steps, full, cache = [], run.roles["student"].module, Cache(sampler.causal)
    with torch.no_grad():
        sampler.generate(request.text, request.noise, "FF-P", observe=lambda *s: steps.append(s))
        for (second, x0), (_, made) in zip(steps[1::3], steps[2::3], strict=True):
            noisy = second.noisy + (625 - 937.5) * (second.noisy - x0) / 937.5
            velocity = full(noisy, torch.tensor([625.0]), request.text, cache=cache)
            assert relative_error(made, noisy - 0.625 * velocity) < 1e-4
            full(made, torch.zeros(1), request.text, cache=cache)
            cache.append(cache.take_features().layers)
    assert cache.start == 6


def patches(latents):
    """Return each token's values, as the patch convolution's kernel orders them."""
    frames = [unfold(frame, 2, stride=2).transpose(1, 2) for frame in latents.unbind(2)]
    return torch.cat(frames, dim=1)


def test_the_fusion_sees_the_latest_x0_the_previous_chunks_end_its_input_and_the_anchor():
    run = build(MAIN)
    sampler, request = sampler_of(run).sampler, Request.of(run, ["a red ring moving up"], 0)
    steps, seen, hidden = [], [], []
    fusion, last_block = run.roles["predictor"].module.fusion, run.roles["student"].module.blocks[7]
    fusion.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[0], hidden[-1])))
    last_block.register_forward_hook(lambda *call: hidden.append(call[2][0]))
    with torch.no_grad():
        made = sampler.generate(
            request.text, request.noise, "FPPP", observe=lambda *step: steps.append(step)
        )
    ends = torch.cat([torch.zeros_like(made[:, :, :1]), made[:, :, 1::2]], dim=2)
    assert len(seen) == 9
    for number, (shown, anchor) in enumerate(seen):
        chunk, earlier = divmod(number, 3)
        noise, x0 = steps[4 * chunk][0].noisy, steps[4 * chunk + earlier][1]
        latents = x0, ends[:, :, [chunk, chunk]], 0.375 * x0 + 0.625 * 0.75 * noise
        expected = torch.cat([*map(patches, latents), layer_norm(anchor, (64,))], dim=2)
        assert relative_error(shown, expected) < 1e-5


@pytest.mark.parametrize(
    ("design", "fusion"), [([], "fusion.0.weight"), (REFINER, "fusion.weight")]
)
def test_gradient_runs_through_every_p_step_and_into_f(design, fusion):
    """Against finite differences."""
    run = build(MAIN, *design, "plugins.rollout.exit_step=3", ONE_CHUNK)
    weight = torch.randn(4, *SHAPE, generator=torch.Generator().manual_seed(0))

    def objective():
        return (run.batches(1)[-1][0].sample.double() * weight).sum()

    objective().backward()
    for role, name in [
        ("student", "blocks.3.ffn.net.2.weight"),
        ("predictor", fusion),
        ("predictor", "proj_out.weight"),
    ]:
        parameter = run.roles[role].parameters[name]
        slope = slope_along_gradient(objective, parameter, 3e-4)
        assert slope == pytest.approx(parameter.grad.norm().item(), rel=0.02), name


def test_beside_dmd_the_regression_is_stage_ones_loss_times_its_weight():
    joint = build(
        shallow(MAIN),
        "run.critic_updates=1",
        "plugins.rollout.exit_step=3",
        "plugins.predictor_v4.regression=2.5",
    )
    init = joint.plugins["predictor_v4"].table["init"]
    stage1 = build(shallow(STAGE1), f"plugins.predictor_v4.init={init}")
    batch = stage1.batches(1)[0][0]
    twin = joint.batches(1)[-1][0]
    twin.data, twin.normal = batch.data, batch.normal
    alone, beside = (
        run.plugins["predictor_v4"].instance.student_loss(each)["predictor_loss"]
        for run, each in ((stage1, batch), (joint, twin))
    )
    assert beside.item() == pytest.approx(2.5 * alone.item(), rel=1e-6) and beside.requires_grad


@pytest.mark.slow
def test_an_old_predictor_keeps_its_design_through_training_and_export(cli):
    settings = quick(
        "run={steps=1, global_batch=1, critic_updates=1}", *V4, "plugins.rollout.exit_step=3"
    )
    said = cli(MAIN, *flags(settings), "--output", "run").err
    assert 'design = "v4", source_blocks = [2, 6]' in said and "warning" not in said
    assert read_metadata(Path("run/latest/predictor.safetensors"))["design"] == "v4"
    cli("export", "run", "--output", "export")
    table = json.loads(Path("export/fvtrain.json").read_text())["plugins"]["predictor_v4"]
    assert (table["design"], table["source_blocks"]) == ("v4", [2, 6])
    assert torch.equal(sample_of("export"), sample_of("run"))


@pytest.mark.slow
def test_a_stored_refiner_keeps_its_score(cli):
    scoring = ("--schedule", "FPPP", "--samples", 96, "--json")
    said = cli("eval", MAIN, *flags(REFINER), *scoring)
    assert json.loads(said.out)["FPPP"]["error"] < 0.015


def test_other_exits_are_counted_apart_and_the_predictors_rate_falls_over_its_own():
    exits = "plugins.rollout={exit_weights=[0, 0, 0, 1], other_exits={FFFF=3}}"
    run = train(
        shallow(MAIN),
        "run",
        "run={steps=8, global_batch=1}",
        ONE_CHUNK,
        exits,
        "checkpoint.enabled=false",
    )
    last = read_log("run")[-1]
    assert run.roles["predictor"].schedule_updates == 2
    assert 0 < last["exit_count_p3"] == last["predictor_step"] == 8 - last["exit_count_other"] < 8
