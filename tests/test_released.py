"""What was stored with release 0.1 opens and goes on."""

import hashlib
import json

import pytest
from safetensors.torch import load_file

from fvtrain import Location
from helpers import MAIN, flags, read_log, relative_error
from released.commands import COMMANDS, HERE, sample_of


def assert_log_of_the_release(released, name):
    expected = json.loads((released / "logs.json").read_text())[name]
    for entry, old in zip(read_log(name), expected, strict=True):
        for key, value in old.items():
            wanted = pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
            assert entry[key] == wanted, key


def test_shipped_files_that_old_runs_name_are_unchanged():
    for name, checksum in json.loads((HERE / "shipped_files.json").read_text()).items():
        content = Location(f"fvtrain_plugins:nano/{name}").path.read_bytes()
        assert hashlib.sha256(content).hexdigest() == checksum, name


@pytest.mark.parametrize("name", ["main_job", "lora"])
def test_a_stopped_run_goes_on_with_its_old_command_line(cli, released, name):
    assert "resumed after step 2" in cli(*COMMANDS[name], "--output", name, "--resume").err
    assert_log_of_the_release(released, name)


@pytest.mark.parametrize("name", ["main_job", "lora"])
def test_a_stopped_run_goes_on_from_its_stored_recipe(cli, released, name):
    cli("resume", name)
    assert_log_of_the_release(released, name)


@pytest.mark.parametrize("name", ["main_job", "lora", "export"])
def test_a_stage_starts_from_what_was_stored(cli, released, name):
    still = flags(["run.steps=1", "roles.student.lr=0", "plugins.nano.allow_other_world=true"])
    recipe, *settings = COMMANDS["lora" if name == "lora" else "main_job"]
    own = ["--set", "roles.predictor.groups={blocks.lr=0, fusion_residual.lr=0}"] * (recipe == MAIN)
    cli(recipe, *settings, *still, *own, "--from", name, "--output", "next")
    assert relative_error(sample_of("next"), load_file("samples.safetensors")[name]) < 1e-4


def test_old_data_trains_as_it_did(cli, released):
    cli(*COMMANDS["from_parquet"], "--output", "from_parquet")
    assert_log_of_the_release(released, "from_parquet")


@pytest.mark.parametrize("name", ["main_job", "lora", "export"])
def test_stored_models_sample_and_export_as_they_did(cli, released, name):
    expected = load_file("samples.safetensors")[name]
    cli("export", name, "--output", "again")
    assert relative_error(sample_of(name), expected) < 1e-4
    assert relative_error(sample_of("again"), expected) < 1e-4
