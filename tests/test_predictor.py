import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from fvtrain import UsageError, train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.sampling.request import Request
from helpers import (
    MAIN,
    V4,
    build,
    identical,
    read_log,
    slope_along_gradient,
    snapshot,
    state_of,
    train,
)
from shallow import shallow

LOG_NAMES = """student_step predictor_step critic_step training_mode exit_step dmd_loss
dmd_gradient_norm dmd_score_timestep predictor_grad_norm full_grad_norm critic_loss critic_grad_norm
step_time_s lr_predictor_fusion lr_predictor_blocks lr_full lr_fake_score exit_count_f0
exit_count_p1 exit_count_p2 exit_count_p3 peak_memory_gib"""


def latents(run, schedule):
    return Request.of(run, ["a red ring moving up", "a blue disc moving left"], 0).latents(
        sampler_of(run).sampler, schedule
    )


def embeddings(run, role):
    weights = run.roles[role].module.state_dict()
    return snapshot(
        {
            n: t
            for n, t in weights.items()
            if n.startswith(("patch_embedding", "condition_embedder"))
        }
    )


def test_an_untrained_predictor_gives_the_video_of_f():
    run = build(MAIN, "plugins.predictor_v4={init=false, design='v4'}")
    assert torch.equal(latents(run, "FPPP"), latents(run, "F"))
    assert not torch.equal(latents(run, "FFFF"), latents(run, "F"))
    full, predictor = (run.roles[name].module for name in ("student", "predictor"))
    for copy, source in zip(predictor.blocks, predictor.source_blocks, strict=True):
        assert identical(copy.state_dict(), full.blocks[source].state_dict())


def test_the_predictor_gets_the_inputs_that_it_should():
    run, calls, hidden = build(MAIN, *V4), [], []
    run.roles["predictor"].module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    last_block = run.roles["student"].module.blocks[-1]
    last_block.register_forward_hook(lambda _, inputs, outputs: hidden.append(outputs[0]))
    latents(run, "FPFP")
    # Full runs F0, F2 and the context pass of each chunk; the Predictor P1 and P3.
    assert [call[1][0].item() for call in calls] == [937.5, 625.0] * 3
    for chunk in range(3):
        for call, anchor in zip(
            calls[2 * chunk : 2 * chunk + 2], hidden[3 * chunk :], strict=False
        ):
            assert torch.equal(call[4], anchor)
            assert call[5] is (hidden[3 * chunk - 1] if chunk else None)


def test_an_f0_exit_leaves_the_predictor_alone():
    run = build(shallow(MAIN), "plugins.ema.start=0", "run.critic_updates=1")
    predictor, full, rollout = run.roles["predictor"], run.roles["student"], run.services["rollout"]
    for exit_step in (2, 0, 1):
        rollout.student_exits = [exit_step]
        before, full_before = state_of(run, predictor), state_of(run, full)
        train_step(run)
        assert identical(before, state_of(run, predictor)) == (exit_step == 0)
        assert (run.metrics["predictor_grad_norm"] == 0) == (exit_step == 0)
        assert not identical(full_before, state_of(run, full))
    assert (predictor.updates, full.updates) == (2, 3)


def test_the_frozen_parts_follow_full_and_its_ema():
    run = build(shallow(MAIN), "plugins.ema.start=0", "run.critic_updates=1")
    for _ in range(3):
        before = embeddings(run, "predictor")
        train_step(run)
        assert identical(embeddings(run, "predictor"), embeddings(run, "student"))
        assert not identical(embeddings(run, "predictor"), before)
    raw, ema = embeddings(run, "student"), run.services["ema"]
    averaged = snapshot({name: ema.averages[run.roles["student"]][name] for name in raw})
    with ema.applied(run):
        assert identical(embeddings(run, "predictor"), averaged)
    assert identical(embeddings(run, "predictor"), raw)


def test_predictor_only_leaves_full_alone_and_never_exits_at_f0():
    run = build(shallow("predictor_v4_only"))
    full, predictor = (
        snapshot(run.roles[name].module.state_dict()) for name in ("student", "predictor")
    )
    train_step(run)
    train_step(run)
    assert identical(full, run.roles["student"].module.state_dict())
    assert not identical(predictor, run.roles["predictor"].module.state_dict())
    exits = {
        run.services["rollout"].exit_step(b[0]) for step in range(1, 30) for b in run.batches(step)
    }
    assert exits == {1, 2, 3}


def test_joint_gradient_runs_through_every_p_step_and_into_f0():
    """Against finite differences, with the re-noised inputs held at their unperturbed values."""
    run = build(MAIN, *V4, "plugins.rollout.exit_step=2", "plugins.wan.frames=2")
    predictor, inputs = run.roles["predictor"].module, {}

    def hold(module, arguments):
        return (inputs.setdefault(arguments[1][0].item(), arguments[0]), *arguments[1:])

    predictor.register_forward_pre_hook(hold)
    weight = torch.randn(4, 12, 2, 4, 4, generator=torch.Generator().manual_seed(0))

    def objective():
        return (run.batches(1)[-1][0].sample.double() * weight).sum()

    objective().backward()
    for role, name in (("student", "blocks.3.ffn.net.2.weight"), ("predictor", "fusion.2.weight")):
        parameter = run.roles[role].parameters[name]
        slope = slope_along_gradient(objective, parameter, 2e-3)
        assert slope == pytest.approx(parameter.grad.norm().item(), rel=0.01)


def test_stage_one_regresses_onto_fulls_next_steps():
    """Untrained, and with one chunk and one P step, its loss is the gap between F and FF."""
    one_step = ["plugins.wan.frames=2", "plugins.sampler.steps=[1000, 500]"]
    run = build(shallow("predictor_v4_stage1"), "plugins.predictor_v4.design=v4", *one_step)
    batch = run.batches(1)[0][0]
    with torch.no_grad():
        one, two = (
            sampler_of(run).sampler.generate(
                batch.data["text"], lambda p: batch.normal(p, (12, 2, 4, 4)), s
            )
            for s in ("F", "FF")
        )
    train_step(run)
    assert run.metrics["predictor_loss"] == pytest.approx(
        (one - two).square().mean().item(), rel=1e-5
    )
    assert run.metrics["predictor_grad_norm"] > 0
    assert not run.roles["student"].trainable


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("plugins.predictor_v4.init_step=7", "but init_step is 7"),
        ("plugins.predictor_v4.source_blocks=[0, 3]", r"has source blocks \[6, 7\]"),
        ("plugins.predictor_v4.design=v4", "has design finisher, not v4"),
        ("plugins.predictor_v4.noise_share=0.5", "has noise share 0.75, not 0.5"),
        ("plugins.sampler.schedule=FPPF", "must end in P"),
        ("plugins.sampler.shift=3", "was trained for the timesteps"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(override, expected):
    with pytest.raises(UsageError, match=expected):
        build(MAIN, override)


def test_log_and_checkpoint():
    only_fppp = "plugins.rollout.other_exits.FFFF=0"
    five_steps = "run={steps=5, log_every=2, global_batch=1, critic_updates=2}"
    train(shallow(MAIN), "out", five_steps, "plugins.ema.start=1", only_fppp)
    log = read_log("out")
    assert {*LOG_NAMES.split()} <= json.loads(
        Path("out/train_log.jsonl").read_text().split("\n")[0]
    ).keys()
    assert [entry["student_step"] for entry in log] == [1, 2, 4, 5]
    p_exits = sum(log[-1][f"exit_count_p{step}"] for step in (1, 2, 3))
    assert (log[-1]["predictor_step"], log[-1]["exit_count_f0"]) == (p_exits, 5 - p_exits)
    state = json.loads(Path("out/checkpoint_final/state.json").read_text())
    expected = {
        "student_step": 5,
        "predictor_step": p_exits,
        "critic_step": 10,
        "training_mode": "joint",
    }
    assert state.items() >= (expected | {"final": True, "format_version": 2}).items()
    with safe_open("out/latest/predictor_ema.safetensors", "pt") as file:
        header = {
            "design": "finisher",
            "source_blocks": "[0, 1]",
            "rollout": "F0_P1_P2_P3",
            "full_key": "generator_ema",
            "ema_decay": "0.99",
        }
        assert (
            file.metadata().items() >= (header | {k: str(v) for k, v in expected.items()}).items()
        )
    assert {path.stem for path in Path("out/latest").glob("*.safetensors")} == {
        "student",
        "student_ema",
        "predictor",
        "predictor_ema",
        "critic",
    }
