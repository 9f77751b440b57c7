"""Weights that are damaged, not finite or on the wrong base are refused, however they are named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fvtrain import Checkpoint, UsageError
from fvtrain_plugins.api import read_tensors
from fvtrain_plugins.sampling.source import open_source
from helpers import assert_same_run, build, flags, identical, snapshot, train
from shallow import shallow

FINETUNE = shallow("finetune")
SMALL = ("run.steps=2", "run.global_batch=1")
LORA = "plugins.lora={rank=2}"
QUERY = "blocks.0.attn1.to_q"
STORED, OWN = "plugins.stored_weights.roles.student", "plugins.wan.roles.student.weights"
LENIENT = "plugins.stored_weights.bases.student.strict=false"
NAMINGS = pytest.mark.parametrize("key", [STORED, OWN])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each has its first step in shards, and its last in whole files."""
    folder = tmp_path_factory.mktemp("runs")
    for name, more in {"whole": (), "lora": (LORA,)}.items():
        train(FINETUNE, folder / name, *SMALL, "checkpoint.every=1", *more)
    return folder


def flip_a_bit(checkpoint):
    """The lowest of one weight, which no fingerprint would notice."""
    whole = checkpoint / "student.safetensors"
    values = next(t for name, t in read_tensors(whole).items() if name.startswith(QUERY))
    file = whole if whole.exists() else next(checkpoint.glob("resume/*.distcp"))
    content = bytearray(file.read_bytes())
    content[content.index(values[...].numpy().tobytes()[:64])] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("step", ["checkpoint_step_00001", "checkpoint_final"])
@pytest.mark.parametrize("run", ["whole", "lora"])
def test_a_damaged_checkpoint_is_refused_by_every_name_of_its_file(cli, runs, run, step):
    checkpoint = shutil.copytree(runs / run / step, Path("saved").absolute())
    assert bool(Checkpoint(checkpoint).in_shards) == (step != "checkpoint_final")
    Path("link.safetensors").symlink_to(checkpoint / "student.safetensors")
    build(FINETUNE, f"{STORED}=saved/student.safetensors")
    flip_a_bit(checkpoint)
    namings = [
        f"{STORED}=saved/student.safetensors",
        f"{OWN}=./link.safetensors",
        "plugins.stored_weights.bases.student.files=['saved/student.safetensors']",
    ]
    for naming in namings:
        with pytest.raises(UsageError, match="saved is damaged"):
            build(FINETUNE, naming)
    said = cli("export", FINETUNE, "--set", namings[1], "--output", "out", status=2).err
    assert "saved is damaged" in said
    with pytest.raises(UsageError, match="saved is damaged"):  # as a Predictor's file is read
        read_tensors(Path("link.safetensors"))


def style(down=0.1):
    (model,) = Path(FINETUNE).parents[1].glob("weights/transformer/*.safetensors")
    width = len(load_file(model)[f"{QUERY}.weight"])
    factors = {"A": torch.full((2, width), down), "B": torch.full((width, 2), 0.1)}
    tensors = {f"transformer.{QUERY}.lora_{part}.weight": t for part, t in factors.items()}
    save_file(tensors, "style.safetensors")
    return "./style.safetensors"


@NAMINGS
def test_an_adapter_on_another_base_is_refused_unless_that_is_meant(cli, runs, key):
    cli("export", runs / "whole", "--output", "other")
    adapter = f"{key}={runs}/lora/latest/student.safetensors"
    build(FINETUNE, adapter)
    elsewhere = (adapter, "plugins.wan.roles.student.model=./other")
    with pytest.raises(UsageError, match=f"trained on another base .* --set {LENIENT}"):
        build(FINETUNE, *elsewhere)
    said = cli("export", FINETUNE, *flags(elsewhere), "--output", "out", status=2).err
    assert "trained on another base" in said
    build(FINETUNE, *elsewhere, LENIENT)


def test_a_lora_run_is_not_sampled_on_another_model_unless_that_is_meant(runs):
    other = f"{OWN}={runs}/whole/latest/student.safetensors"
    with pytest.raises(UsageError, match=f"has changed.* --set {LENIENT}"):
        sampled_weights(runs / "lora", other)
    sampled_weights(runs / "lora", other, LENIENT)


@pytest.mark.parametrize("command", [("export",), ("sample", "--prompt", "a")], ids=lambda c: c[0])
@pytest.mark.parametrize("key", [STORED, OWN])
@pytest.mark.parametrize("role", ["generator", "student_high", "critic"])
def test_weights_for_a_role_that_the_recipe_lacks_are_refused(cli, command, key, role):
    line = f"{key.replace('student', role)} = '{style()}'"
    Path("mine.toml").write_text(f"extends = '{FINETUNE}'\n{line}\n")
    said = cli(command[0], "mine.toml", *command[1:], "--output", "out", status=2).err
    assert f"roles.{role}" in said and "no such role" in said


def test_a_recipe_that_names_its_critics_weights_can_be_sampled():
    line = f"{STORED.replace('student', 'critic')} = '{style()}'"
    Path("mine.toml").write_text(f"extends = '{shallow('dmd')}'\n{line}\n")
    assert "critic" not in open_source("mine.toml").roles


def test_an_adapter_may_lie_over_a_further_one_on_its_own_base(runs):
    under = f"plugins.stored_weights.bases.student.files=['{style()}']"
    build(FINETUNE, f"{STORED}={runs}/lora/latest/student.safetensors", under)


def sampled_weights(folder, *overrides):
    run = open_source(str(folder), overrides=overrides)
    run.call("setup")
    return run.roles["student"].module.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{"lora_alpha": 8}, {"lora_alpha": 2, "init_lora_weights": "pissa"}], ids=str
)
def test_a_run_goes_on_with_a_base_that_release_0_2_misread(config):
    """That release took no notice of this header, so a file with none is the oracle."""
    settings = (*SMALL, LORA, f"{OWN}={style()}")
    train(FINETUNE, "plain", *settings)
    expected = sampled_weights("plain")
    train(FINETUNE, "old", *settings, stop_after=1)
    for path in list(Path().rglob("style.safetensors")):
        tensors = snapshot(load_file(path))
        path.unlink()
        save_file(tensors, path, {"lora_config": json.dumps(config)})
    train(FINETUNE, "old", *settings, resume=True)
    assert_same_run("old", "plain")
    assert identical(sampled_weights("old"), expected)


@NAMINGS
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused(key, value):
    with pytest.raises(UsageError, match=rf"style.safetensors.*not finite.*{QUERY}.weight"):
        build(FINETUNE, f"{key}={style(down=value)}")
