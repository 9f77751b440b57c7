"""What would train to a useless result is refused, and the shipped recipes guard against one."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from fvtrain import Run, RunError, UsageError, hookimpl, load_recipe, train
from fvtrain.config.recipe import shipped_recipes
from fvtrain.config.settings import Settings
from fvtrain.plugins.loading import load_plugins
from fvtrain_plugins.evaluation.watch import VideoStatistics, vital_signs
from fvtrain_plugins.nano import world
from fvtrain_plugins.nano.plugin import Nano
from fvtrain_plugins.wan.published import PUBLISHED
from helpers import MAIN, build, flags, quick, read_log
from made_data import video_rows, write_rows
from shallow import one_block

TINY = ("run={steps=1, global_batch=1}",)
STAGE1 = one_block("predictor_v4_stage1")
WATCHED = (
    "plugins.validation={enabled=true, data_samples=2}",
    "plugins.collapse_watch={enabled=true, teacher_steps=1}",
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A bidirectional run that saw images, and a causal one with a window, each with an export."""
    from fvtrain.cli import main

    folder = tmp_path_factory.mktemp("stages")
    own = "plugins.sampler={steps=[1000, 600], window=4, sink=2, positions='relative'}"
    stages = {
        "bidirectional": ("i2v_finetune", "plugins.nano.world=weave"),
        "causal": ("causal_init", own),
    }
    for name, (recipe, setting) in stages.items():
        train(load_recipe(one_block(recipe), quick(*TINY, setting)), folder / name)
        assert main(["export", str(folder / name), "--output", str(folder / f"{name}_export")]) == 0
    return folder


def start_flags(way, run):
    return {
        "run": ["--from", run],
        "export": ["--from", f"{run}_export"],
        "file": ["--set", f"plugins.wan.roles.student.weights={run}/latest/student.safetensors"],
        "model": flags([f"plugins.wan.roles.student={{model='{run}_export', weights=false}}"]),
    }[way]


@pytest.mark.parametrize(
    ("recipe", "way"),
    [
        ("predictor_v4_stage1", "run"),
        ("self_forcing_dmd", "export"),
        ("long_tuning", "file"),
        ("causal_cd", "model"),
    ],
)
def test_a_causal_stage_refuses_a_bidirectional_start(cli, runs, recipe, way):
    command = ("check", one_block(recipe), *start_flags(way, runs / "bidirectional"))
    assert "which is bidirectional" in cli(*command, status=2).err
    cli(*command, "--set", "plugins.wan.allow_bidirectional_start=true")


def test_wans_own_model_is_bidirectional_in_any_folder(cli):
    Path("p.txt").write_text("a cat")
    command = ("check", "wan/long_tuning", "--set", "plugins.prompts.path=p.txt")
    assert "1.3B-Diffusers, which is bidirectional" in cli(*command, status=2).err
    Path("copy").mkdir()
    config = PUBLISHED["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"]["transformer/config.json"]
    command += ("--set", "plugins.wan.roles.student.model=./copy")
    for name, status in (("WanTransformer3DModel", 2), ("CausalWanTransformer3DModel", 0)):
        Path("copy/config.json").write_text(json.dumps(config | {"_class_name": name}))
        cli(*command, status=status)


@pytest.mark.parametrize(
    ("recipe", "way", "differing"),
    [
        ("predictor_v4_stage1", "run", "window, sink, positions, steps"),
        ("predictor_v4_stage1", "file", "window, sink, positions, steps"),
        ("causal_cd", "export", "window, sink, positions"),
        (MAIN, "run", "window, sink, positions"),  # the shallow recipe's steps count as the user's
    ],
)
def test_a_frozen_model_keeps_the_sampler_that_it_learned(cli, runs, recipe, way, differing):
    command = ("check", one_block(recipe), *start_flags(way, runs / "causal"))
    said = cli(*command, status=2).err
    assert f"another {differing} than it learned" in said
    cli(*command, *shlex.split(re.search("Pass (.*)", said)[1]))
    cli(*command, "--set", "plugins.wan.allow_other_sampler=true")


def test_a_frozen_text_model_is_given_no_images(cli, runs):
    teacher, text_model = "plugins.wan.roles.teacher", Path(STAGE1).parents[1] / "weights"
    command = ("check", one_block("i2v_dmd"), "--set", f"{teacher}.model={text_model}")
    assert "role 'teacher' is frozen and would be given images" in cli(*command, status=2).err
    cli(*command, "--set", "plugins.wan.allow_text_model=true")
    cli(*command, "--set", f"{teacher}.weights={runs}/bidirectional/latest/student.safetensors")
    cli("check", one_block("finetune"), "--set", "plugins.wan.images=first")  # which learns them
    Path("prompts.txt").write_text("a\nb")
    scoring = ("eval", one_block("finetune"), "--set", "plugins.wan.images=first")
    assert "--clips needs no teacher" in cli(*scoring, "--prompts", "prompts.txt", status=2).err


def test_a_stored_run_goes_on_with_what_a_new_one_may_not_start_with(cli, runs):
    allowed = "plugins.wan.allow_bidirectional_start=true"
    command = (STAGE1, "--from", runs / "bidirectional", *flags([*TINY, "run.steps=2"]))
    cli(*command, "--set", allowed, "--output", "out", "--stop-after", 1)
    cli("resume", "out", "--set", allowed.replace("true", "false"))


@pytest.mark.parametrize(
    ("recipe", "setting", "problem", "way_out"),
    [
        (MAIN, "!plugins.predictor_v4.init", "needs a trained", "plugins.predictor_v4.init=false"),
        (
            "dmd",
            "plugins.collapse_watch={}",
            "nothing to watch",
            "plugins.validation.data_samples=2",
        ),
        (
            "finetune",
            "plugins.vsa.linear_steps=2000",
            "only the sparsity 0.09 of 0.9",
            "plugins.vsa.allow_unfinished_ramp=true",
        ),
        ("causal_cd", "plugins.sampler.context_noise=9", "clean history", None),
        ("causal_init", "plugins.sampler.context_noise=9", "clean history", None),
    ],
)
def test_a_useless_run_is_refused_with_its_way_out(cli, recipe, setting, problem, way_out):
    assert problem in cli("check", one_block(recipe), "--set", setting, status=2).err
    if way_out:
        cli("check", one_block(recipe), *flags([setting, way_out]))


def test_a_teachers_guidance_is_not_dropped_for_stored_trajectories():
    labels = np.array([1000, 937.5, 2500 / 3, 625, 0], np.float32)
    states = np.zeros((1, 5, 12, 6, 4, 4), np.float32)
    rows = video_rows(range(1), trajectory_latents=states, trajectory_timesteps=labels)
    write_rows("data/a.parquet", rows)
    settings = [*TINY, "plugins.prompts.enabled=false", "plugins.parquet.path=data"]
    settings.append("plugins.ode_regression.guidance=3")
    with pytest.raises(UsageError, match="guidance: is for the teacher"):
        Run(load_recipe("ode_init", settings))
    choice = "plugins.ode_regression.stored_trajectories"
    assert "teacher" in Run(load_recipe("ode_init", [*settings, f"{choice}=false"])).roles
    assert "teacher" not in Run(load_recipe("ode_init", [*settings, f"{choice}=true"])).roles


@pytest.mark.parametrize(
    ("recipe", "setting", "use"),
    [
        ("finetune", "plugins.muon={}", "roles.student.optimizer=muon"),
        ("finetune", "plugins.ema.start=201", "run.steps=201"),
        ("dmd_gan", "plugins.rollout.exit_weights=[1, 5, 5, 5]", "plugins.sampler.schedule=FF"),
        ("dmd_gan", "plugins.sampler.negative_prompt=dull", "plugins.dmd.guidance=2"),
        ("causal_cd", "plugins.sampler.negative_prompt=dull", "plugins.causal_cd.guidance=2"),
        ("finetune", "plugins.sampler.negative_prompt=dull", "plugins.sampler.guidance=2"),
    ],
)
def test_a_key_with_no_effect_is_named(capsys, recipe, setting, use):
    Run(load_recipe(one_block(recipe), [setting]))
    warning = f"{setting.partition('=')[0]} has no effect"
    assert warning in capsys.readouterr().err
    Run(load_recipe(one_block(recipe), [setting, use]))
    assert warning not in capsys.readouterr().err


def test_every_dmd_recipe_keeps_earlier_weights_and_at_real_size_watches_the_teacher():
    real_size = 0
    for name in (name for name in shipped_recipes() if not name.startswith("base/")):
        recipe = load_recipe(name)
        if "dmd" not in recipe.values["plugins"]:
            continue
        settings = recipe.validate(Settings, recipe.values)
        assert 0 < settings.checkpoint.weights_every <= settings.run.steps / 3, name
        if name.startswith("wan/"):
            real_size += 1
            tables = {key: plugin.table for key, plugin in load_plugins(recipe).items()}
            validation, watch = tables["validation"], tables["collapse_watch"]
            assert validation["every"] == settings.checkpoint.weights_every, name
            assert validation["data_samples"] and not validation["path"], name  # nothing to fetch
            assert watch["reference"] == "teacher", name
            assert watch["teacher_guidance"] == tables["dmd"]["guidance"], name
    assert real_size >= 18


def test_the_shipped_recipes_take_what_the_benchmarks_measure_as_better():
    for name in ("long_tuning", "wan/long_tuning"):
        assert load_recipe(name).values["plugins"]["sampler"]["positions"] == "relative"
    assert load_recipe("dmd_gan").values["roles"]["student"]["optimizer"] == "muon"
    options = Run(load_recipe(STAGE1)).services["predictor"].network_options
    assert (options["design"], options["noise_share"]) == ("finisher", 0.75)


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if "predictor_v4" in name])
def test_the_predictor_has_one_design_on_nano_and_at_real_size(name):
    remakes_older_weights = name.startswith(("nano/", "swerve/"))
    table = load_recipe(name).values["plugins"]["predictor_v4"]
    assert remakes_older_weights == bool(table.keys() & {"design", "noise_share"})


def test_validation_starts_from_the_datas_own_prompts_and_images():
    run = build(one_block("i2v_dmd"), *WATCHED)
    samples, batch = run.services["validation"].samples, run.batches(1)[0][0]
    assert samples.prompts == batch.data["prompts"][:2]
    condition = samples.request(range(4)).condition()  # two seeds for each
    assert torch.equal(condition.given[::2], batch.data["first_frame_latent"][:2])
    assert torch.equal(condition.text[1::2], batch.data["text"][:2])


def test_coming_nearer_to_the_teacher_is_no_collapse():
    run = build(one_block("dmd"), *WATCHED)
    watch, warnings = run.services["watch"], []

    def videos(motion):
        return [VideoStatistics({"motion": motion}, torch.tensor([float(n % 2)])) for n in range(4)]

    watch.state["references"]["teacher"] = {"motion": 1.0, "diversity": 0.5**0.5}
    for run.step, motion in enumerate([0.1, 0.3, 0.2, 0.9, 0.8, 0.5, 2.0]):
        watch.review(run, {"FF": videos(motion)})
        warnings.append(run.metrics["watch/warning"])
    assert warnings == [0, 0, 1, 0, 0, 1, 1]

    run.services["validation"].samples.prompts[0] = "a blue ring moving down, as after a resume"
    watch.review(run, {"FF": videos(1.0)})
    assert watch.state["references"]["teacher"]["motion"] != 1.0


@pytest.mark.parametrize("source", ["student", "teacher", "decoder"])
def test_validation_keeps_nothing_that_is_not_finite(monkeypatch, source):
    run = build(one_block("dmd"), *WATCHED)
    run.directory = Path.cwd()
    if source == "decoder":
        monkeypatch.setattr(Nano, "decode", lambda _, latents: world.decode(latents) * torch.nan)
    else:
        run.roles[source].module.register_forward_hook(lambda *call: call[2] + torch.inf)
    with pytest.raises(RunError, match="not finite"):
        run.call("on_start")
    assert len(list(Path().rglob("*.mp4"))) == (4 if source == "teacher" else 0)
    assert not run.services["watch"].state["references"]


@pytest.mark.parametrize(
    ("recipe", "spoilt"),
    [
        ("long_tuning", 0),
        ("long_tuning", 2),
        ("self_forcing_dmd", 0),
        ("self_forcing_dmd_economy", 0),
    ],
)
def test_one_bad_sample_costs_one_update(recipe, spoilt):
    class Spoil:
        @hookimpl(wrapper=True)
        def load_data(self, batch):
            data = yield
            return data | {"text": data["text"] * torch.nan} if batch.update == spoilt else data

    settings = quick("run={steps=2, global_batch=1, skip_nonfinite=9}", "plugins.spoil={}")
    carries = recipe.endswith("economy")
    is_last = spoilt or carries  # the step's last update, so the save comes next
    settings += [] if is_last else ["checkpoint.enabled=false"]
    settings += [] if carries else ["plugins.rollout.exit_step=0"]
    settings += ["plugins.rollout.reuse=2"] if recipe == "self_forcing_dmd" else []
    loaded = load_recipe(one_block(recipe), settings)
    loaded.classes["spoil"] = Spoil
    assert train(loaded, "whole").skipped_updates == 1
    if is_last:
        train(loaded, "parts", stop_after=1)
        train(loaded, "parts", resume=True)
        assert read_log("whole")[1:] == read_log("parts")[1:]


def test_a_shipped_recipes_watch_takes_a_validation_with_one_seed(cli):
    Path("p.txt").write_text("a cat")
    one_seed = ("plugins.prompts.path=p.txt", "plugins.validation={prompts=['a'], seeds=[0]}")
    cli("check", "wan/dmd", *flags(one_seed))
    videos = [VideoStatistics({"motion": motion}, torch.zeros(3, 1, 1, 1)) for motion in (1.0, 2.0)]
    assert vital_signs(videos, seeds=1) == {"motion": 1.5}
