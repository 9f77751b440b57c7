"""Periodic saves hold shards only, and serve every command as whole files do."""

import gc
import json
import shutil
import threading
import time
import weakref
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from fvtrain import Checkpoint, RunError, hookimpl
from fvtrain.testing import train_on_nano
from fvtrain_plugins.launch.watchdog import Watchdog
from fvtrain_plugins.weights.files import read_metadata
from helpers import MAIN, build, flags, identical, plugin, quick, saved_weights, train
from processes import command, finish, on_ranks, start
from released.commands import TINY, UNTRAINED, sample_of
from sample_plugins import LINE
from shallow import one_block

pytestmark = pytest.mark.slow
JOB = (*TINY, *UNTRAINED, "plugins.ema.start=0", "plugins.rollout.exit_step=1")
SAVING = ("checkpoint.every=2", "checkpoint.weights_every=2", "run.steps=3")
OTHER_WORLD = "plugins.nano.allow_other_world=true"
ROLES = ("student", "student_ema", "predictor", "predictor_ema", "critic")


def _train_without_gathering(folder):
    def refuse(*_, **__):
        raise AssertionError("a save has gathered a tensor")

    DTensor.full_tensor = refuse
    train(MAIN, folder, *JOB, *SAVING)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """`weights_step_00002` has the whole files of `checkpoint_step_00002`."""
    folder = tmp_path_factory.mktemp("two_ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        on_ranks(2, _train_without_gathering, "run")
    return folder / "run"


def whole_files(folder):
    return {path.stem for path in Path(folder).glob("*.safetensors")}


def test_only_the_end_and_weights_only_saves_have_whole_files(two_ranks):
    assert whole_files(two_ranks / "checkpoint_step_00002") == set()
    assert whole_files(two_ranks / "weights_step_00002") == {*ROLES}
    assert whole_files(two_ranks / "checkpoint_final") == {*ROLES}
    assert not (two_ranks / "weights_step_00002/resume").exists()


def test_whole_files_hold_what_pytorch_reads_from_the_shards(two_ranks):
    final = two_ranks / "checkpoint_final"
    for file, prefix in (("critic", "weights/critic"), ("student_ema", "plugins/ema/student")):
        ours = {f"{prefix}/{n}": t for n, t in load_file(final / f"{file}.safetensors").items()}
        theirs = {key: torch.zeros_like(tensor) for key, tensor in ours.items()}
        dcp.load(theirs, checkpoint_id=final / "resume", no_dist=True)
        assert identical(ours, theirs)


def test_every_command_takes_shards(cli, two_ranks):
    shards, whole = two_ranks / "checkpoint_step_00002", two_ranks / "weights_step_00002"
    assert torch.equal(sample_of(shards), sample_of(whole))
    for name, source in (("one", shards), ("other", whole)):
        cli("export", source, "--output", name)
    for file in ("transformer/diffusion_pytorch_model.safetensors", "predictor.safetensors"):
        assert Path("one", file).read_bytes() == Path("other", file).read_bytes()
    assert "FPPP" in cli("eval", shards, "--samples", 48).out

    average = load_file(whole / "student_ema.safetensors")
    starts = [
        f"plugins.stored_weights.runs=['{shards}']",
        f"plugins.stored_weights.roles.student={shards}/student_ema.safetensors",
        f"plugins.wan.roles.student.weights={shards}/student_ema.safetensors",
    ]
    for given in starts:
        assert identical(build("dmd", *TINY, OTHER_WORLD, given).roles["student"].weights, average)
    assert whole_files(shards) == set()


def test_consolidate_writes_the_whole_files_on_demand(cli, two_ranks):
    shutil.copytree(two_ranks / "checkpoint_step_00002", "run/checkpoint_step_00002")
    assert cli("consolidate", "run").out.count("wrote") == len(ROLES)
    for role in ROLES:
        made, expected = (
            Path(folder, f"{role}.safetensors")
            for folder in ("run/checkpoint_step_00002", two_ranks / "weights_step_00002")
        )
        assert identical(load_file(made), load_file(expected))
        assert read_metadata(made) == read_metadata(expected)
    Checkpoint(Path("run/checkpoint_step_00002")).verify()
    assert "already" in cli("consolidate", "run").out


def test_damaged_shards_are_refused(cli, two_ranks):
    shutil.copytree(two_ranks / "checkpoint_step_00002", "saved")
    with Path("saved/resume/__1_0.distcp").open("r+b") as file:
        file.seek(5000)
        file.write(b"oops")
    for arguments in (
        ["consolidate"],
        ["export", "--output", "out"],
        ["dmd", *flags([*TINY, OTHER_WORLD]), "--from"],
    ):
        assert "is damaged" in cli(*arguments, "saved", status=2).err


def test_a_run_that_is_cut_short_at_a_periodic_save_ends_with_whole_files(cli):
    settings = (*TINY, "roles.student.schedule=constant", plugin("fault", "Fault"))
    train("finetune", "out", *settings, "plugins.fault.what=SIGTERM")
    assert whole_files("out/latest") == set()
    train("finetune", "out", *settings, "plugins.fault.what=none", "run.steps=2", resume=True)
    train("finetune", "whole", *settings, "plugins.fault.what=none", "run.steps=2")
    assert identical(saved_weights("out"), saved_weights("whole"))


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(monkeypatch):
    stepped, write, order = threading.Event(), dcp.save, []

    class Signal:
        @hookimpl
        def after_step(self, run):
            order.append(f"step {run.step}")
            if run.step == 3:
                stepped.set()

    def slow(*arguments, **options):
        assert stepped.wait(60)
        order.append("write")
        return write(*arguments, **options)

    train("finetune", "stopped", *TINY, stop_after=2)
    monkeypatch.setattr(dcp, "save", slow)
    train_on_nano(Signal, "out", recipe="finetune", overrides=[*TINY, "checkpoint.every=2"])
    assert order.index("step 3") < order.index("write")
    saved = Checkpoint(Path("out/checkpoint_step_00002")).read_shards("student.safetensors")
    assert identical(saved, load_file("stopped/latest/student.safetensors"))


@pytest.mark.parametrize("steps", [2, 3], ids=["at the end", "in the background"])
def test_non_finite_weights_are_never_saved(steps):
    settings = (*TINY, plugin("bad", "Overflow"), "checkpoint.every=1", "run.skip_nonfinite=9")
    with pytest.raises(RunError, match=r"00002: the weights are not finite \(.*proj_out.bias"):
        train("finetune", "out", *settings, f"run.steps={steps}")
    assert [path.name for path in Checkpoint.all_in(Path("out"))] == ["checkpoint_step_00001"]


def test_non_finite_weights_on_one_rank_fail_the_save_on_all():
    settings = flags(quick(*TINY, plugin("bad", "Overflow"), "run.steps=2"))
    codes, errors = finish(start(2, command, "finetune", *settings, "--output", "out"))
    assert codes == [1, 1] and all("not finite" in error for error in errors)
    assert Checkpoint.all_in(Path("out")) == []


def test_each_save_is_staged_under_a_new_name():
    class Names:
        seen = []

        @hookimpl
        def on_save(self, directory):
            self.seen.append(directory)

    train_on_nano(Names, "out", recipe=LINE, steps=4, overrides=["checkpoint.every=1"])
    assert len(set(Names.seen)) == 4 and not any(path.exists() for path in Names.seen)
    assert json.loads(Path("out/latest/state.json").read_text())["format_version"] == 2


class WeightReader:
    @hookimpl
    def on_save(self, run, directory):
        if run.step == 2 and run.is_main:
            load_file(directory / "student.safetensors")


def _read_weights_in_on_save():
    problem = "student.safetensors was opened before .*plugin 'WeightReader'.*run.save_as"
    with pytest.raises(RunError, match=problem):
        train_on_nano(WeightReader, "out", recipe=LINE, overrides=["checkpoint.every=1"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plugin_that_opens_a_weight_file_in_on_save_is_told_what_to_do(ranks):
    on_ranks(ranks, _read_weights_in_on_save)
    assert [path.name for path in Checkpoint.all_in(Path("out"))] == ["checkpoint_step_00001"]
    assert not any(Path("out").glob(".saving*"))


def test_a_plugin_adds_a_weight_file_in_one_call_of_on_save():
    class HalfCopy:
        steps = []

        @hookimpl
        def on_save(self, run):
            self.steps.append(run.step)
            role = run.roles["student"]
            run.save_as("half.safetensors", role, {n: t.half() for n, t in role.weights.items()})

    train_on_nano(HalfCopy, "out", recipe="finetune", overrides=[*TINY, "checkpoint.every=2"])
    assert HalfCopy.steps == [2, 4]
    for folder in Checkpoint.all_in(Path("out")):
        Checkpoint(folder).consolidate()
        Checkpoint(folder).verify()
        halved = {n: t.half() for n, t in load_file(folder / "student.safetensors").items()}
        assert identical(load_file(folder / "half.safetensors"), halved)


@pytest.mark.parametrize(("owner", "name"), [(Future, "set_result"), (Watchdog, "_watch")])
def test_no_thread_holds_a_run_once_it_has_ended(monkeypatch, owner, name):
    last_act = getattr(owner, name)
    # A thread may be put aside between its last act and dropping its arguments.
    monkeypatch.setattr(owner, name, lambda *given: (last_act(*given), time.sleep(1)))
    run = weakref.ref(train(one_block("finetune"), "out", "run.steps=2", "checkpoint.every=1"))
    gc.collect()
    assert run() is None
