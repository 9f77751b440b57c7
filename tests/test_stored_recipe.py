"""A run goes on from the recipe in its folder, wherever that is and whatever has been retuned."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import fvtrain.config.recipe
from helpers import MAIN, ROOT, assert_same_run, flags, plugin, quick, read_log, train
from released.commands import TINY, UNTRAINED, sample_of
from shallow import one_block

pytestmark = pytest.mark.slow
JOB = (*TINY, *UNTRAINED, "plugins.ema.start=1")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(MAIN, folder / "whole", *JOB)
    train(MAIN, folder / "stopped", *JOB, stop_after=2)
    return folder


@pytest.mark.parametrize("how", ["cp -rL", "zip", "mv"])
def test_a_copied_or_moved_run_ends_as_the_unbroken_one(cli, runs, how):
    if how == "zip":
        shutil.unpack_archive(shutil.make_archive("packed", "zip", runs / "stopped"), "copy")
    elif how == "mv":
        shutil.copytree(runs / "stopped", "copy", symlinks=True)
    else:
        subprocess.run([*how.split(), runs / "stopped", "copy"], check=True)
    assert "resumed after step 2" in cli("resume", "copy").err
    assert_same_run(runs / "whole", "copy")
    assert Path("copy/latest").readlink() == Path("checkpoint_final")
    assert "nothing to do" in cli("resume", "copy").err


def test_files_that_moved_with_the_run_are_found(cli):
    Path("project").mkdir()
    Path("project/p.txt").write_text("a red ring moving up\na blue disc moving left\n")
    train("finetune", "project/base", *TINY)
    own = ("plugins.prompts.path=project/p.txt", "plugins.stored_weights.runs=['project/base']")
    settings = (*TINY, *own, "plugins.lora.rank=2")
    train("dmd", "whole", *settings)
    train("dmd", "project/run", *settings, stop_after=2)
    expected = sample_of("whole")
    Path("project").rename("elsewhere")
    assert "p.txt has moved with the run" in cli("resume", "elsewhere/run").err
    assert_same_run("whole", "elsewhere/run")
    assert sample_of("elsewhere/run").equal(expected)


def test_set_changes_the_stored_recipe_under_the_usual_rules(cli):
    train("moe_dmd", "out", *TINY, "roles.student.recompute_every=1", stop_after=1)
    changed = ("--set", "roles.critic.lr=0.25", "--stop-after", 2)
    assert "roles.critic_low.lr: 0.001 -> 0.25" in cli("resume", "out", *changed, status=2).err
    cli("resume", "out", *changed, "--allow-changes", "--set", "roles.student.recompute_every=2")
    roles = json.loads(Path("out/latest/state.json").read_text())["recipe"]["roles"]
    assert (roles["critic_high"]["lr"], roles["student_low"]["recompute_every"]) == (0.25, 2)


def test_resume_runs_no_stored_code_and_makes_up_no_secret(cli):
    own = plugin("mine", "Secretive")
    train("finetune", "out", *TINY, own, "plugins.mine.token=abc", stop_after=1)
    assert "never choose code" in cli("resume", "out", status=2).err
    assert "token: is a secret" in cli("resume", "out", "--set", own, status=2).err
    cli("resume", "out", *flags([own, "plugins.mine.token=abc"]))


def test_a_version_1_state_is_migrated_in_memory_only(released):
    path = Path("main_job/latest/state.json")
    stored = path.read_bytes()
    checkpoint = fvtrain.Checkpoint.at(released / "main_job")
    added = {key: checkpoint.state[key] for key in checkpoint.state.keys() - json.loads(stored)}
    origin = {"directory": str(released / "main_job"), "recipe_name": "main_job"}
    assert added == origin | {"provenance": {}, "commits": {}, "held": {}, "stretches": []}
    checkpoint.verify()
    assert path.read_bytes() == stored


def test_resume_names_what_is_no_run(cli, runs):
    assert "nothing to resume" in cli("resume", "absent", status=2).err
    assert "name the run folder" in cli("resume", runs / "stopped/latest", status=2).err
    assert not Path("absent").exists()


@pytest.fixture
def retune(monkeypatch, tmp_path):
    """Changes the shipped recipes, as a later release would."""
    folder = shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    monkeypatch.setattr(fvtrain.config.recipe, "_shipped_folder", lambda: folder)

    def change(name, old, new):
        text = (folder / f"{name}.toml").read_text()
        assert old in text
        (folder / f"{name}.toml").write_text(text.replace(old, new))

    return change


def retune_the_main_job(retune):
    retune(MAIN, "lr = 1e-5", "lr = 1e-3")
    retune("base/nano_predictor_dmd", "batch_critic = true", "history_gradient = true")
    retune("base/nano_predictor_dmd", "decay = 0.99", "")
    retune("base/nano_prompts", "fvtrain_plugins:nano/captions.txt", "hf://lab/absent/prompts.txt")


def test_an_old_command_line_goes_on_after_a_retuning(cli, runs, retune):
    shutil.copytree(runs / "stopped", "out", symlinks=True)
    retune_the_main_job(retune)
    retune("base/nano_predictor_dmd", "[plugins.ema]", "[plugins.muon]\n[plugins.ema]")
    command = (MAIN, *flags(quick(*JOB)), "--output", "out", "--resume")
    refused = cli(*command, "--set", "roles.critic.lr=0.5", status=2).err
    assert "has changed since" in refused and "roles.critic.lr: 0.003 -> 0.5" in refused
    printed = cli(*command, "--stop-after", 3).err
    assert "using the stored recipe" in printed and "roles.student.lr: 1e-05 -> 0.001" in printed
    cli(*command)
    assert_same_run(runs / "whole", "out")


def test_a_run_of_the_release_goes_on_after_a_retuning(cli, retune, released):
    retune_the_main_job(retune)
    command = (MAIN, *flags(quick(*JOB)), "--output", "main_job", "--resume")
    assert "using the stored recipe" in cli(*command).err
    expected = json.loads(Path("logs.json").read_text())["main_job"][-1]
    assert read_log("main_job")[-1]["dmd_loss"] == pytest.approx(expected["dmd_loss"], rel=1e-3)


def test_only_a_shipped_recipes_own_changes_are_taken_back(cli, retune):
    rate = "roles.student.lr=0.5"
    train("finetune", "out", *TINY, rate, stop_after=1)
    resume = (*flags(quick(*TINY)), "--output", "out", "--resume")
    assert "roles.student.lr: 0.5 -> 0.0002" in cli("finetune", *resume, status=2).err
    assert "plugins.vsa: absent" in cli("finetune_vsa", *resume, "--set", rate, status=2).err
    own = cli(one_block("finetune"), *resume, "--set", "run.seed=1", "--set", rate, status=2).err
    assert "fvtrain resume" in own and "using the stored" not in own


def test_the_users_own_edits_are_never_taken_for_a_retuning(cli, retune, released):
    def resume(recipe, *more, folder="out", status=2):
        arguments = (recipe, *flags(quick(*TINY)), "--output", folder, "--resume", *more)
        printed = cli(*arguments, status=status).err
        assert "using the stored" not in printed
        return printed

    mine = Path("recipes/mine.toml")  # among the shipped ones, as in a checkout
    mine.write_text("extends = 'dmd'\nroles.critic.lr = 0.5")
    train(str(mine), "out", *TINY, stop_after=1)
    mine.write_text("extends = 'dmd'\nroles.critic.lr = 0.25")
    assert "0.5 -> 0.25" in resume(mine)
    mine.write_text("extends = 'dmd_vsa'\nroles.critic.lr = 0.5")
    assert "plugins.vsa: absent -> selected" in resume(mine)
    mine.write_text("extends = 'dmd'\nroles.critic.lr = 0.5")
    assert "roles.student.lr" in resume(mine, "--unset", "roles.student")
    assert "roles.student.lr" in cli("resume", "out", "--unset", "roles.student", status=2).err
    assert "plugins.lora: selected -> absent" in resume("dmd", folder="lora")
    retune("dmd", "guidance = 1.2", "guidance = 2.0")
    assert "guidance: 1.2 -> 2.0" in resume(mine, "--allow-changes", status=0)


def test_an_experts_stored_defaults_do_not_hide_the_keys_of_its_kind(cli):
    train("finetune", "a", *TINY, "roles.student.lr=0.1")
    tuned = "teacher.weights='a/latest/student.safetensors', teacher_low.strict=false"
    settings = (*TINY, f"plugins.wan.roles={{{tuned}}}")
    train("moe_dmd", "whole", *settings, "run.steps=2")
    train("moe_dmd", "parts", *settings, "run.steps=2", stop_after=1)
    cli("resume", "parts")
    assert_same_run("whole", "parts")


def test_the_closing_table_knows_the_start_after_a_resume(cli):
    for name, rate in (("a", 0.1), ("b", 0.01)):
        train("finetune", name, *TINY, f"roles.student.lr={rate}")
    own = ("plugins.wan.roles.student.weights=b/latest/student.safetensors", "roles.student.lr=0")
    closing = "plugins.before_after={enabled=true, samples=48, teacher_steps=1}"
    short = (*TINY, "run={steps=2, critic_updates=1}")
    train("dmd", "first", *short, "plugins.stored_weights.runs=['a']")
    train(
        "dmd", "out", *short, *own, closing, "plugins.stored_weights.runs=['first']", stop_after=1
    )
    cli("resume", "out")
    scores = json.loads(Path("out/samples/scores.json").read_text())
    assert scores["before"]["FF"]["error"] == scores["after"]["FF"]["error"]


@pytest.mark.parametrize("override", ["plugins=3", "plugins.prompts.path=~nobody_here/p.txt"])
def test_a_mistake_in_set_is_named(cli, runs, override):
    assert (
        override.split("=")[0] in cli("resume", runs / "stopped", "--set", override, status=2).err
    )
