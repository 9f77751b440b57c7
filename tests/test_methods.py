"""Flow matching, ODE regression, bidirectional DMD, experts and LoRA, against stock diffusers."""

from itertools import pairwise

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.training_utils import compute_density_for_timestep_sampling

from fvtrain import Run, UsageError, load_recipe, train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.methods.rollout import plugin as rollout
from fvtrain_plugins.sampling.plugin import StudentSampler
from fvtrain_plugins.sampling.request import Request
from helpers import (
    build,
    flags,
    identical,
    quick,
    read_log,
    relative_error,
    state_of,
    train,
)
from shallow import shallow

SHAPE = (12, 6, 4, 4)
VIDEOS = ("plugins.prompts.enabled=false", "plugins.nano_videos={}")


def unloaded(recipe, *overrides):
    """A checked run with no weights."""
    return Run(load_recipe(recipe, quick(*overrides)))


@pytest.fixture(scope="module")
def glide():
    """The folder of the shallow model that `teacher` is."""
    return unloaded(shallow("finetune")).plugins["wan"].table["model"]


@pytest.fixture(scope="module")
def teacher(glide):
    folder = f"{glide}/transformer"
    model = WanTransformer3DModel.from_pretrained(folder).requires_grad_(False)
    return lambda x, t, text: model(x, torch.as_tensor(t).float().expand(len(x)), text).sample


def spy(run, role):
    """The timesteps of every call to a role's model."""
    calls = []
    run.roles[role].module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[1]))
    return calls


@pytest.mark.parametrize("target", ["velocity", "x0"])
def test_flow_matching_loss(teacher, target):
    run = build(shallow("finetune"), f"plugins.flow_matching.target={target}")
    batch = run.batches(1)[0][0]
    share, clean, noise = (
        torch.tensor(batch.uniform("timestep.0")),
        batch.data["latents"],
        batch.normal("noise", SHAPE),
    )
    sigma = (3 * share / (1 + 2 * share)).view(-1, 1, 1, 1, 1)
    error = teacher(
        (1 - sigma) * clean + sigma * noise, sigma.flatten() * 1000, batch.data["text"]
    ) - (noise - clean)
    train_step(run)
    expected = (error * (sigma if target == "x0" else 1)).square().mean()
    assert run.metrics["flow_loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("scheme", ["uniform", "logit_normal", "mode"])
def test_timestep_distributions_equal_diffusers(scheme):
    run = unloaded(
        "finetune", f"plugins.flow_matching={{timesteps='{scheme}', shift=1, logit_mean=0.5}}"
    )
    drawn = compute_density_for_timestep_sampling(
        scheme, 200_000, 0.5, 1.0, 1.29, generator=torch.Generator().manual_seed(0)
    )
    sigmas = 1 - drawn if scheme == "mode" else drawn  # there it indexes a falling table
    shares = torch.linspace(0.05, 0.95, 10)
    ours = [run.services["sample"].timestep(share.item()) / 1000 for share in shares]
    assert ours == pytest.approx(sigmas.quantile(shares).tolist(), abs=0.005)


def test_teacher_forcing_hides_the_clean_chunk_itself_and_later_ones():
    run = build(shallow("causal_init"))
    batch = run.batches(1)[0][0]
    clean, seen = batch.data["latents"], {}
    run.roles["student"].module.register_forward_pre_hook(
        lambda _, inputs, extras: (
            seen.update(extras, t=inputs[1]) or (inputs, extras | {"clean": history})
        ),
        with_kwargs=True,
    )
    history = clean.clone().requires_grad_()
    batch.sample[:, :, 2:4].sum().backward()
    assert seen["clean"] is clean
    assert history.grad.abs().sum((0, 1, 3, 4)).bool().tolist() == [
        True,
        True,
        False,
        False,
        False,
        False,
    ]
    assert len(seen["t"].unique()) == 4 * 3


def test_ode_trajectories_are_the_teachers_at_the_students_timesteps(teacher, glide):
    run = build(
        shallow("ode_init"),
        "plugins.ode_regression={substeps=2, guidance=2.0}",
        f"plugins.wan.model={glide}",
    )
    batch = run.batches(1)[0][0]
    x, text, states = batch.normal("noise.0", SHAPE), batch.data["text"], []
    plain = torch.linspace(1, 0, 9)
    sigmas = 5 * plain / (1 + 4 * plain)
    for sigma, following in pairwise(sigmas):
        states.append(x)
        x = x + (following - sigma) * (
            2 * teacher(x, sigma * 1000, text) - teacher(x, sigma * 1000, text * 0)
        )
    assert (
        relative_error(
            run.services["sample"].trajectory(run, batch), torch.stack([*states[::2], x], 1)
        )
        < 1e-4
    )

    calls = []
    run.roles["student"].module.register_forward_hook(
        lambda _, inputs, output: calls.append((*inputs[:2], output))
    )
    train_step(run)
    ((noisy, timesteps, velocity),) = calls
    for row in range(4):
        for frame in range(6):
            step = (sigmas * 1000 - timesteps[row, frame]).abs().argmin()
            assert relative_error(noisy[row, :, frame], states[step][row, :, frame]) < 1e-4
    expected = (noisy - timesteps[:, None, :, None, None] / 1000 * velocity - x).square().mean()
    assert run.metrics["ode_loss"] == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("start", ["noise", "data"])
def test_bidirectional_rollout(teacher, start):
    run = build(
        shallow("dmd"),
        *VIDEOS,
        "plugins.sampler.steps=[1000, 757, 522]",
        f"plugins.rollout={{exit_step=1, start='{start}'}}",
    )
    batch = run.batches(1)[-1][0]
    x0, text, noise = batch.data["latents"], batch.data["text"], batch.normal("noise.0", SHAPE)
    if start == "noise":
        x0, noise = noise - teacher(noise, 1000, text), batch.normal("noise.1", SHAPE)
    noisy = 0.243 * x0 + 0.757 * noise
    assert relative_error(batch.sample, noisy - 0.757 * teacher(noisy, 757, text)) < 1e-4
    assert batch.sample.requires_grad
    assert not run.batches(1)[0][0].sample.requires_grad


def test_context_noise_reaches_the_context_pass():
    run = build(
        shallow("self_forcing_dmd"),
        "plugins.sampler.context_noise=100",
        "plugins.rollout.exit_step=0",
    )
    batch, calls = run.batches(1)[-1][0], []
    run.roles["student"].module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    expected = 0.9 * batch.sample + 0.1 * batch.normal("noise.context", SHAPE)
    assert [call[1][0].item() for call in calls] == [1000, 100, 1000, 100, 1000]
    torch.testing.assert_close(calls[3][0], expected[:, :, 2:4])


@pytest.mark.parametrize("option", ["dmd.batch_guidance=false", "prompts.cache=true"])
def test_cheaper_ways_change_no_result(option):
    train(shallow("dmd"), "one", "run.steps=1", "checkpoint.enabled=false")
    train(shallow("dmd"), "other", "run.steps=1", "checkpoint.enabled=false", f"plugins.{option}")
    assert read_log("one")[0] == pytest.approx(read_log("other")[0], rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "extra"),
    [
        ("moe_finetune", []),
        ("moe_dmd", []),
        ("self_forcing_dmd", ["plugins.moe_boundary.boundary=0.875"]),
    ],
)
def test_one_expert_learns_in_an_update_and_only_in_its_range(recipe, extra):
    run = build(shallow(recipe), "run.micro_batch=2", "plugins.ema.start=0", *extra)
    experts = [run.roles[f"student_{side}"] for side in ("high", "low")]
    calls = {name: spy(run, name) for name in run.roles}
    while not all(role.updates > 1 for role in experts):
        before = [(state_of(run, role), role.updates) for role in experts]
        train_step(run)
        moved = [
            not identical(state, state_of(run, role))
            for role, (state, _) in zip(experts, before, strict=True)
        ]
        assert sum(moved) == 1
        assert moved == [
            role.updates > count for role, (_, count) in zip(experts, before, strict=True)
        ]
    for name, timesteps in calls.items():
        denoising = torch.cat(
            [t for t in timesteps if t.any()] or [torch.zeros(0)]
        )  # both experts cache at 0
        assert (denoising >= 875).all() if name.endswith("high") else (denoising < 875).all()


def test_experts_are_chosen_by_their_share_of_the_timesteps():
    run = unloaded("moe_finetune", "run.steps=1000")
    student, method = sampler_of(run).student, run.services["sample"]
    drawn = torch.tensor(
        [student.draw_timesteps(run.batches(s)[0][0], "t", method.timestep) for s in range(1, 2001)]
    )
    assert (drawn[:, 0] >= 875).float().mean() == pytest.approx(
        0.3, abs=0.03
    )  # shift 3 takes 0.7 to 0.875
    assert drawn.median() == pytest.approx(750, abs=15)
    assert [run.roles[f"student_{side}"].schedule_updates for side in ("high", "low")] == [300, 700]


def test_twin_experts_with_a_cache_each_sample_as_one_model():
    videos = []
    for extra in ([], ["plugins.moe_boundary.boundary=0.875"]):
        run = build(shallow("self_forcing_dmd"), *extra)
        videos.append(
            Request.of(run, ["a red ring moving up"], 0).latents(sampler_of(run).sampler, "FFFF")
        )
    assert torch.equal(*videos)


@pytest.mark.parametrize(("recipe", "side"), [("moe_finetune", "high"), ("moe_dmd", "low")])
def test_one_expert_can_learn_alone_and_ranges_are_shown(cli, recipe, side):
    settings = quick(f"plugins.moe_boundary.train={side}", "checkpoint.enabled=false")
    said = cli(shallow(recipe), *flags(settings), "--output", "out").err
    span = {"high": (875, 1000), "low": (0, 875)}[side]
    assert f"student_{side}: timesteps {span[0]} to {span[1]}, 100% of updates" in said
    last = read_log("out")[-1]
    assert [
        last[f"student_{side}_{name}"] for name in ("step", "share", "min_timestep", "max_timestep")
    ] == [3, 1, *span]


@pytest.mark.parametrize(
    ("recipe", "boundary", "starved"),
    [("moe_finetune", 0.99, "student_high"), ("moe_dmd", 0.7, "student_low")],
)
def test_a_boundary_that_starves_an_expert_is_refused(recipe, boundary, starved):
    with pytest.raises(UsageError, match=f"starves '{starved}'"):
        build(recipe, f"plugins.moe_boundary.boundary={boundary}")


@pytest.mark.parametrize("recompute", [0, 1])
def test_a_shared_base_gives_the_gradients_of_separate_models(recompute):
    results = []
    for shared in ("true", "false"):
        run = build(
            shallow("dmd_lora"),
            f"plugins.lora.share_base={shared}",
            f"roles.student.recompute_every={recompute * (shared == 'true')}",
        )
        assert len({role.module for role in run.roles.values()}) == (1 if shared == "true" else 3)
        parameters = run.roles["student"].parameters | run.roles["critic"].parameters
        generator = torch.Generator().manual_seed(0)
        for name in sorted(parameters):
            parameters[name].data.normal_(std=0.1, generator=generator)
        critic_batch, student_batch = run.batches(1)[0][0], run.batches(1)[-1][0]
        losses = (
            run.call("critic_loss", batch=critic_batch)[0]
            | run.call("student_loss", batch=student_batch)[0]
        )
        sum(losses.values()).backward()
        results.append(losses | {name: parameter.grad for name, parameter in parameters.items()})
        assert all(value.any() for value in results[-1].values())
        assert sum(
            p.grad is not None
            for m in {r.module for r in run.roles.values()}
            for p in m.parameters()
        ) == len(parameters)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("plugins.lora.roles=['student']", "must hold 'critic'"),
        (
            "plugins.lora.roles=['student', 'critic', 'teacher']",
            "'teacher' is no denoiser that learns",
        ),
        (
            "plugins.wan.roles.student.weights=fvtrain_plugins:nano/weights/causal_init.pt",
            "different weights",
        ),
        ("roles.critic.recompute_every=1", "whose model it shares"),
    ],
)
def test_a_base_that_cannot_be_shared_is_refused(override, expected):
    with pytest.raises(UsageError, match=expected):
        build("dmd_lora", override)


@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [1, 2, 1, 6]])
def test_exits_are_drawn_by_their_weights(weights):
    run = unloaded("self_forcing_dmd", f"plugins.rollout.exit_weights={weights}")
    drawn = [run.services["rollout"].exit_step(run.batches(s)[-1][0]) for s in range(1, 4001)]
    shares = [drawn.count(step) / len(drawn) for step in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.02)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("plugins.my_rollout.reuse=9", "plugins.my_rollout.reuse: exceeds run.critic_updates"),
        ("plugins.my_sampler.guidance=2", "plugins.my_sampler.guidance: must be 1 for a rollout"),
        (
            "plugins.my_rollout.history_gradient=true",
            "plugins.my_rollout.history_gradient: needs plugins.my_sampler.chunk_frames",
        ),
    ],
)
def test_an_error_names_a_plugin_as_the_recipe_selects_it(setting, expected):
    renamed = [
        "plugins.rollout.enabled=false",
        f"plugins.my_rollout.plugin_file={rollout.__file__}:Rollout",
        "plugins.sampler.enabled=false",
        "plugins.my_sampler={}",
    ]
    recipe = load_recipe("dmd", quick(*renamed, setting))
    recipe.classes["my_sampler"] = StudentSampler
    with pytest.raises(UsageError, match=expected):
        Run(recipe)
