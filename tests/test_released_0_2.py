"""What was stored with release 0.2 opens, whole."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fvtrain import Checkpoint
from helpers import flags, relative_error
from released.commands import sample_of
from released.v0_2.commands import COMMANDS, EVAL, VBENCH
from test_released import assert_log_of_the_release

pytestmark = pytest.mark.usefixtures("released_0_2")


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_in_shards_goes_on_from_its_stored_recipe(cli, released_0_2, name):
    assert Checkpoint.at(Path(name)).in_shards and not list(Path(name).rglob("*.safetensors"))
    cli("resume", name, "--stop-after", 3)
    cli("resume", name)
    assert_log_of_the_release(released_0_2, name)


@pytest.mark.parametrize("name", ["main_job", "buckets"])
def test_it_goes_on_with_its_old_command_line(cli, released_0_2, name):
    assert "resumed after step 2" in cli(*COMMANDS[name], "--output", name, "--resume").err
    assert_log_of_the_release(released_0_2, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["main_job", "lora", "long_tuning", "buckets", "export"])
def test_stored_models_sample_and_export_as_they_did(cli, name):
    expected = load_file("samples.safetensors")[name]
    cli("export", name, "--output", "again")
    assert relative_error(sample_of(name), expected) < 1e-4
    assert relative_error(sample_of("again"), expected) < 1e-4


def test_a_stage_starts_from_shards(cli):
    still = flags(["run.steps=1", "roles.student.lr=0"])
    cli(*COMMANDS["lora"], *still, "--from", "lora", "--output", "next")
    assert relative_error(sample_of("next"), load_file("samples.safetensors")["lora"]) < 1e-4


def test_the_dataset_trains_as_it_did(cli, released_0_2):
    Path("buckets").rename("stopped")
    cli(*COMMANDS["buckets"], "--output", "buckets")
    assert_log_of_the_release(released_0_2, "buckets")


def test_a_vbench_folder_goes_on_where_it_stopped(cli):
    lost = Path("vbench/a red disc moving up-3.mp4")
    lost.unlink()
    assert "1 videos made; 5 of 5" in cli(*VBENCH).out and lost.exists()


def test_stored_scores_are_reported_and_scored_again(cli):
    cli(*EVAL)
    old, new = (json.loads(Path(f"main_job/eval/eval_00{n}.json").read_text()) for n in (0, 1))
    assert new["scores"]["FPPP"]["error"] == pytest.approx(old["scores"]["FPPP"]["error"], rel=1e-3)
    Path("main_job/eval/eval_001.json").unlink()
    cli("report", "main_job")
    assert "FPPP" in Path("main_job/report.html").read_text()
