"""Resuming is exact, and every fault leaves the last good checkpoint usable."""

import fcntl
import json
import pickle
import resource
import shutil
import signal
from pathlib import Path

import pytest
from torch.distributed.checkpoint import BytesStorageMetadata

from fvtrain import RunError, UsageError
from fvtrain.formats.checkpoint import checksum
from helpers import MAIN, SMALL_RECIPES, assert_same_run, flags, plugin, quick, read_log, train
from sample_plugins import LINE
from shallow import one_block
from unbroken import job
from unbroken import unbroken as unbroken

pytestmark = pytest.mark.slow
FINETUNE = one_block("finetune")


@pytest.fixture(scope="module")
def stopped_main_job(tmp_path_factory):
    return train(one_block(MAIN), tmp_path_factory.mktemp("stopped"), stop_after=1).directory


@pytest.fixture(scope="module")
def finetuned(tmp_path_factory):
    """Holds the run `whole`, and the same run `stopped` after its first step."""
    folder = tmp_path_factory.mktemp("finetuned")
    train(FINETUNE, folder / "whole")
    train(FINETUNE, folder / "stopped", stop_after=1)
    return folder


@pytest.fixture
def stopped(finetuned):
    shutil.copytree(finetuned / "stopped", "out", symlinks=True)


def listing(folder="out"):
    return sorted(path.name for path in Path(folder).glob("checkpoint_*"))


def reseal(folder, name):
    sums = json.loads(Path(folder, "checksums.json").read_text())
    Path(folder, "checksums.json").write_text(
        json.dumps(sums | {name: checksum(Path(folder, name))})
    )


@pytest.mark.parametrize("recipe", SMALL_RECIPES)
def test_a_resumed_run_is_bit_identical(unbroken, recipe):
    """Stops fall before, at and after the EMA's start."""
    path, settings = job(recipe)
    for stop in (1, 2, 3, None):
        assert train(path, "parts", *settings, resume="auto", stop_after=stop).step == (stop or 4)
    assert_same_run(unbroken(recipe), "parts")
    assert Path("parts/latest/note.txt").read_text() == "step 4"


@pytest.mark.parametrize("setting", ["checkpoint.background=false", "roles.student.optimizer=muon"])
def test_the_log_is_cut_back_to_the_checkpoint(setting):
    overrides = ["run.steps=6", "checkpoint.every=2", "plugins.muon={}", setting]
    train(FINETUNE, "whole", *overrides, "checkpoint.every=0")
    with pytest.raises(ZeroDivisionError):
        train(
            FINETUNE,
            "out",
            *overrides,
            plugin("fault", "Fault"),
            "plugins.fault={what='raise', step=6}",
        )
    with Path("out/train_log.jsonl").open("a") as log:
        log.write('{"student_st')
    assert listing()[-1] == "checkpoint_step_00004"
    train(FINETUNE, "out", *overrides, resume=True)
    assert_same_run("whole", "out")


@pytest.fixture
def without_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP"])
def test_a_signal_finishes_the_step_and_saves(cli, without_nohup, name):
    overrides = quick(plugin("fault", "Fault"), f"plugins.fault.what={name}")
    assert "stopped after step 2" in cli(LINE, *flags(overrides), "--output", "out").err
    assert listing() == ["checkpoint_step_00002"]


@pytest.mark.parametrize(("keep", "expected"), [(0, []), (1, []), (3, [3, 4])])
def test_rotation_never_removes_the_newest(keep, expected):
    train(LINE, "out", "run.steps=5", "checkpoint.every=1", f"checkpoint.keep={keep}")
    assert listing() == ["checkpoint_final", *(f"checkpoint_step_0000{step}" for step in expected)]
    assert Path("out/latest").readlink() == Path("checkpoint_final")


def test_saving_can_be_switched_off(cli):
    settings = quick("checkpoint.enabled=false", "checkpoint.every=1")
    command = (LINE, *flags(settings), "--output", "out")
    cli(*command)
    assert listing() == []
    assert "already holds a run" in cli(*command, status=2).err


def test_a_finished_run_stays_as_it_is_but_can_be_extended():
    constant = "roles.student.schedule=constant"
    train(FINETUNE, "out", constant)
    before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.*")}
    train(FINETUNE, "out", constant, resume=True)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    train(FINETUNE, "out", constant, "run.steps=5", resume=True)
    train(FINETUNE, "whole", constant, "run.steps=5")
    assert_same_run("whole", "out")


def test_nothing_to_resume(cli):
    assert "nothing to resume" in cli(FINETUNE, "--resume", "--output", "typo", status=2).err
    assert not Path("typo").exists()
    Path("out/.saving").mkdir(parents=True)
    Path("out/.saving/state.json").write_text("{}")
    assert "nothing to resume" in cli(FINETUNE, "--resume", "--output", "out", status=2).err


def test_a_folder_takes_one_run(stopped):
    with pytest.raises(UsageError, match="already holds a run"):
        train(FINETUNE, "out")
    with Path("out/.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(UsageError, match="another fvtrain command is using"):
            train(FINETUNE, "out", resume=True)
    assert len(read_log("out")) == 1


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("roles.critic.lr=0.25", r"roles.critic.lr: \S+ -> 0.25"),
        ("run.steps=9", "run.steps: 3 -> 9"),
        ("run.seed=1", "run.seed: 0 -> 1"),
        ("plugins.ema.enabled=false", "plugins.ema: selected -> absent"),
        (plugin("mine", "Regulariser"), "plugins.mine: absent -> selected"),
    ],
)
def test_a_change_that_matters_is_shown(stopped_main_job, override, shown):
    with pytest.raises(UsageError, match=shown):
        train(one_block(MAIN), stopped_main_job, override, resume=True)


def test_other_changes_are_free_and_any_can_be_allowed(stopped_main_job):
    shutil.copytree(stopped_main_job, "out", symlinks=True)
    free = [
        "run.micro_batch=2",
        "checkpoint.keep=1",
        "roles.critic.recompute_every=1",
        "plugins.watchdog.timeout=99",
    ]
    train(one_block(MAIN), "out", *free, resume=True, stop_after=2)
    with pytest.raises(UsageError, match="do not hold the same state: plugins/ema"):
        train(one_block(MAIN), "out", "plugins.ema.enabled=false", resume=True, allow_changes=True)
    train(one_block(MAIN), "out", "roles.critic.lr=1e-6", resume=True, allow_changes=True)
    assert read_log("out")[-1]["lr_critic"] == 1e-6


def test_changed_data_is_noticed():
    Path("p.txt").write_text("a red ring moving up\n")
    train(one_block("dmd"), "out", "plugins.prompts.path=p.txt", stop_after=1)
    Path("p.txt").write_text("a red ring moving down\n")
    with pytest.raises(UsageError, match=r"data\.prompts_sha256"):
        train(one_block("dmd"), "out", "plugins.prompts.path=p.txt", resume=True)


@pytest.mark.parametrize(
    "name", ["student.safetensors", "resume/__0_0.distcp", "state.json", "checksums.json"]
)
@pytest.mark.parametrize("damage", ["truncate", "alter", "delete"])
def test_damage_is_found_and_an_intact_checkpoint_is_named(name, damage):
    train(LINE, "out", "checkpoint.every=1", stop_after=2)
    path = Path("out/checkpoint_step_00002", name)
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content[:100] if damage == "truncate" else content)
    if damage == "delete":
        path.unlink()
    with pytest.raises(UsageError, match=r"00002 is damaged.*\ncheckpoint_step_00001 is intact"):
        train(LINE, "out", resume=True)
    Path("out/checkpoint_step_00002").rename("damaged")
    assert train(LINE, "out", resume=True).step == 3


def test_a_newer_format_is_refused(cli, stopped):
    state = Path("out/latest/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(UsageError, match="format_version 99"):
        train(FINETUNE, "out", resume=True)
    assert "format_version 99" in cli("eval", "out", status=2).err


@pytest.mark.parametrize("background", ["false", "true"])
@pytest.mark.parametrize("room", [50_000, 300_000, 500_000, 1_000_000])
def test_a_full_disk_fails_the_run_and_spares_the_last_checkpoint(
    finetuned, stopped, room, background
):
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(RunError, match=r"could not save .*00003: .*File too large"):
            train(FINETUNE, "out", f"checkpoint.background={background}", resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert listing() == ["checkpoint_step_00001"]
    assert not any(Path("out").glob(".saving*"))
    train(FINETUNE, "out", resume=True)
    assert_same_run(finetuned / "whole", "out")


def test_a_checkpoint_never_runs_code(cli, stopped):
    class MakesAFile:
        def __reduce__(self):
            return open, ("ran", "w")

    index = pickle.loads(Path("out/latest/resume/.metadata").read_bytes())
    index.state_dict_metadata["plugins/nano/pickled"] = BytesStorageMetadata()
    for content in (MakesAFile(), index):
        Path("out/latest/resume/.metadata").write_bytes(pickle.dumps(content))
        reseal("out/latest", "resume/.metadata")
        with pytest.raises(UsageError, match="not data"):
            train(FINETUNE, "out", resume=True)

    Path("code.py").write_text("open('ran', 'w')")
    state = json.loads(Path("out/latest/state.json").read_text())
    state["recipe"]["plugins"]["nano"]["plugin_file"] = f"{Path.cwd()}/code.py:Nano"
    Path("out/latest/state.json").write_text(json.dumps(state))
    reseal("out/latest", "state.json")
    assert "never choose code" in cli("eval", "out", status=2).err
    assert not Path("ran").exists()
