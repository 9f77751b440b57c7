"""Controls in each stage of training: what every role is shown, resumes, ranks and refusals."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fvtrain
from fvtrain import UsageError
from fvtrain_plugins.api import condition_of
from helpers import MAIN, assert_close_logs, assert_same_run, build, flags, plugin, read_log, train
from made_data import noise_clip, write_clip
from shallow import shallow
from steered import BOTH, KEYS, keys, leading_in, steered_nano, write_controls, write_prompts
from write_combinations import BASE, METHODS

SMALL = ["run={steps=2, global_batch=2}", "plugins.ema={start=0}"]
NO_CRITIC_FILE = "plugins.wan.roles.critic.weights=false"


def clips(cli):
    for seed, direction in enumerate(KEYS):
        write_clip(f"clips/{seed}.mp4", noise_clip(seed, 6), fps=6)
        Path(f"clips/{seed}.txt").write_text(f"a red disc moving {direction}")
        write_controls(f"clips/{seed}", seed, 6, BOTH)
    model = flags(steered_nano())
    cli("preprocess", "clips", "--recipe", shallow("finetune"), "--output", "data", *model)
    return ["plugins.nano_videos.enabled=false", "plugins.parquet.path=data"]


def job(name, cli):
    if name == "teacher_forcing":
        return shallow("causal_init"), [*steered_nano(), *clips(cli), *SMALL]
    if name == "long_tuning":
        lengths = [
            "plugins.long_tuning={frames=14, switch_share=1}",
            "run.critic_updates=1",
            write_prompts(15),
        ]
        return shallow("long_tuning"), [*steered_nano(), NO_CRITIC_FILE, *lengths, *SMALL]
    settings = [NO_CRITIC_FILE, "plugins.predictor_v4.init=false", write_prompts(6), *SMALL]
    return shallow(MAIN), [*steered_nano(), *settings, "plugins.rollout.exit_step=2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["teacher_forcing", "long_tuning", "main"])
def test_it_resumes_exactly_and_matches_on_two_ranks(name, cli, on_two_ranks):
    recipe, settings = job(name, cli)
    run = train(recipe, "whole", *settings)
    train(recipe, "parts", *settings, stop_after=1)
    train(recipe, "parts", *settings, resume=True)
    assert_same_run("whole", "parts")
    for layout in ("shard", "sequence"):
        recomputed = "roles.student.recompute_every=1"
        on_two_ranks(train, recipe, layout, *settings, f"parallel.{layout}=2", recomputed)
        assert_close_logs("whole", layout)

    start, student = (
        load_file(next(Path("model/transformer").glob("*.safe*"))),
        run.roles["student"],
    )
    for layer in ("controls.actions.linear_1.weight", "blocks.0.attn1.prope_o.weight"):
        assert not torch.equal(student.parameters[layer], start[layer])
    if name == "main":
        copied = run.roles["predictor"].module.controls.actions.linear_1.weight
        assert torch.equal(copied, student.module.controls.actions.linear_1.weight)
    plan = cli("plan", recipe, "--json", *flags(settings))
    assert json.loads(plan.out)["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_the_keys(method):
    """A model refuses a call that lacks one of its controls."""
    model = [*steered_nano(["actions"]), "plugins.nano.world=steer"]
    small = [each.replace("[6, 7]", "[0, 1]") for each in METHODS[method]]
    recipe = fvtrain.load_recipe("base/nano", [*BASE, *model, *small, "checkpoint.enabled=false"])
    metrics = fvtrain.train(recipe, "out").metrics
    assert any(name.endswith("_loss") and value > 0 for name, value in metrics.items())


def test_in_long_tuning_each_role_gets_its_own_frames_of_one_stream(cli):
    recipe, settings = job("long_tuning", cli)
    run, calls = build(recipe, *settings, "plugins.dmd.guidance=2.0"), []
    for name, role in run.roles.items():
        role.module.register_forward_pre_hook(
            lambda _, __, extras, name=name: calls.append((name, extras, _start(extras))),
            with_kwargs=True,
        )
    batches = [update[0] for step in (1, 2) for update in run.batches(step)][:3]
    seeds = [KEYS.index(prompt.split()[-1]) for prompt in batches[0].data["prompts"]]
    whole = torch.cat([leading_in(keys(seed, 15)) for seed in seeds]).float().mT[..., None, None]
    assert batches[2].data["prompts"] != batches[0].data["prompts"]  # and the actions go on
    for segment, batch in enumerate(batches):
        calls.clear()
        run.call("student_loss" if batch.is_student else "critic_loss", batch=batch)
        window = whole[:, :, 4 * segment : 4 * segment + 6].clone()
        window[:, :, 0] = 0
        assert torch.equal(condition_of(batch).extras["actions"], window)
        assert len({name for name, *_ in calls}) == 2 + batch.is_student
        for _, extras, start in calls:
            expected = window if start is None else whole[:, :, start : start + 2]
            for branch in extras["actions"].split(2):  # the unconditional one has them too
                assert torch.equal(branch, expected)


def _start(extras):
    return extras["cache"].start if "cache" in extras else None


@pytest.mark.parametrize(
    ("recipe", "role", "settings"),
    [
        ("self_forcing_dmd", "teacher|critic", []),
        ("dmd_lora", "teacher|critic", []),
        ("predictor_v4_stage1", "student", []),
    ],
)
def test_a_role_that_would_ignore_the_control_is_refused(recipe, role, settings):
    with pytest.raises(UsageError, match=f"role '({role})' has never learned 'actions'"):
        build(shallow(recipe), "plugins.actions={}", write_prompts(6, ["actions"]), *settings)


def test_a_shared_base_keeps_the_teachers_control_layers():
    run = build(shallow("dmd_lora"), *steered_nano(), write_prompts(6))
    assert run.roles["student"].module is run.roles["teacher"].module
    assert all("lora_" in name for name in run.roles["student"].parameters)


def test_a_lora_learns_new_control_layers_in_full_and_they_are_sampled(cli):
    steer = ["plugins.nano.world=steer", "plugins.actions={}", "plugins.lora.rank=2"]
    run = train(shallow("finetune"), "run", *steer)
    learned = run.roles["student"].parameters["controls.actions.linear_2.weight"]
    cli("export", "run", "--output", "export")
    exported = load_file(next(Path("export/transformer").glob("*.safetensors")))
    assert learned.any() and torch.equal(exported["controls.actions.linear_2.weight"], learned)
    refusal = cli("export", "run", "--format", "comfy", "--output", "comfy", status=2)
    assert "are left out" in refusal.err
    other = ["plugins.nano.world=swerve", "plugins.nano.allow_other_world=true"]
    other += ["plugins.actions.keys=['w', 'a', 's', 'd']", "plugins.stored_weights.runs=['run']"]
    with pytest.raises(UsageError, match=r"run learned the keys \['left', 'right', 'up', 'down'\]"):
        build(shallow("finetune"), *other)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("finetune", ["plugins.camera={}"], "needs 'camera', but the data holds only"),
        ("dmd", ["plugins.actions={}"], "has no actions, which the model takes; name a file"),
        ("finetune", [plugin("bad", "ControlOfAMethod")], 'its `kind` must be "model"'),
    ],
)
def test_mistakes_are_refused(recipe, settings, message):
    with pytest.raises(UsageError, match=message):
        build(shallow(recipe), *settings)


def test_sparse_attention_refuses_the_camera():
    with pytest.raises(UsageError, match="cannot go with 'camera', whose attention"):
        build(shallow("dmd_vsa"), "plugins.camera={}", write_prompts(6, ["camera"]))


@pytest.mark.slow
def test_validation_and_eval_take_controls(cli, videos, features):
    prompts = write_prompts(6)
    validation = "plugins.validation={enabled=true, path='prompts.csv', seeds=[0], at_start=false}"
    train(shallow("self_forcing_dmd"), "run", *steered_nano(), prompts, *SMALL, validation)
    files = {"actions": "prompts2_actions.csv", "camera": "prompts2_camera.npz"}
    expected = fvtrain.load("run").generate("a red disc moving up", number=2, controls=files)
    assert torch.allclose(videos[2].transpose(0, 1), expected, atol=1e-5)
    assert len(read_log("run")) == 2

    cli("sample", "run", "--prompts", "prompts.csv", "--batch", 2, "--output", "videos")
    assert torch.allclose(videos[-2].transpose(0, 1), expected, atol=1e-5)
    assert "prompts2_camera.npz" in Path("videos/prompts.jsonl").read_text()

    scoring = [*flags([*features, "plugins.scores.teacher_steps=2"]), "--samples", 8]
    scoring += ["--schedule", "F"]
    rows = json.loads(cli("eval", "run", "--prompts", "prompts.csv", *scoring, "--json").out)
    assert rows.keys() == {"F", "teacher"}
    Path("plain.txt").write_text("a red disc\na blue ring")
    refusal = cli("eval", "run", "--prompts", "plain.txt", *scoring, status=2)
    assert "plain.txt has no actions, which the model takes" in refusal.err
