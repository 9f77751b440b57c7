"""A run deletes only what it made, and keeps all that it needs."""

import json
import shutil
from pathlib import Path

import pytest

import fvtrain
from fvtrain import UsageError
from helpers import assert_same_run, flags, identical, quick, saved_weights, train
from processes import CONTEXT
from sample_plugins import LINE
from shallow import one_block

FINETUNE = one_block("finetune")
ROTATING = ("checkpoint.every=1", "checkpoint.keep=1")


def checkpoints(folder):
    return [path.name for path in fvtrain.Checkpoint.all_in(Path(folder))]


def put(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[1]")
    return path


@pytest.mark.parametrize(
    "name",
    [
        "latest",
        "latest/model.pt",
        "checkpoint_final",
        "weights_step_00001/student.safetensors",
        "train_config.json",
        "train_log.jsonl",
    ],
)
@pytest.mark.parametrize("resume", [False, "auto"])
def test_a_run_does_not_start_over_files_that_it_would_replace(name, resume):
    own = put(f"out/{name}")
    with pytest.raises(UsageError, match="another --output"):
        train(FINETUNE, "out", resume=resume)
    assert own.read_text() == "[1]" and len(list(Path("out").iterdir())) == 1


@pytest.mark.parametrize("resume", [None, "always"])
def test_an_unknown_way_to_resume_is_refused(resume):
    with pytest.raises(UsageError, match="resume must be True, False or 'auto'"):
        train(LINE, "out", resume=resume)


def test_a_resume_does_not_take_the_users_folder_for_its_link(cli):
    train(FINETUNE, "out", stop_after=1)
    Path("out/latest").unlink()
    own = put("out/latest/model.pt")
    assert "move it away" in cli("resume", "out", status=2).err and own.exists()


def test_rotation_spares_links_and_what_the_user_has_added():
    settings = ("run.steps=5", "checkpoint.every=1")
    notes = put("out/notes.txt")
    train(LINE, "out", *settings, "checkpoint.keep=3", stop_after=3)
    shutil.move("out/checkpoint_step_00001", "archive")
    Path("out/checkpoint_step_00001").symlink_to(Path("archive").resolve())
    video = put("out/checkpoint_step_00002/videos/best.mp4")
    put("out/checkpoint_step_00003/.DS_Store")
    train(LINE, "out", *settings, "checkpoint.keep=1", resume=True)
    assert checkpoints("out") == [*(f"checkpoint_step_0000{n}" for n in (1, 2)), "checkpoint_final"]
    fvtrain.Checkpoint(Path("archive")).verify()
    assert notes.exists() and video.exists()


def read_slowly(folder, pipe):
    checkpoint = fvtrain.Checkpoint.at(folder)
    pipe.send("open")
    pipe.recv()
    checkpoint.verify()


def test_a_checkpoint_is_not_rotated_while_it_is_read():
    train(LINE, "out", *ROTATING, stop_after=1)
    own_end, other_end = CONTEXT.Pipe()
    reader = CONTEXT.Process(target=read_slowly, args=(Path("out").resolve(), other_end))
    reader.start()
    assert own_end.poll(120)
    train(LINE, "out", *ROTATING, resume=True, stop_after=2)
    own_end.send("go on")
    reader.join()
    assert reader.exitcode == 0
    train(LINE, "out", *ROTATING, resume=True)
    assert checkpoints("out") == ["checkpoint_final"]


def test_a_checkpoint_that_goes_all_the_same_is_named_as_the_cause(cli, monkeypatch):
    train(FINETUNE, "out", stop_after=1)
    verify = fvtrain.Checkpoint.verify

    def renaming(checkpoint, files):
        if "state.json" not in (files := list(files)):
            checkpoint.path.rename("out/checkpoint_final")
        verify(checkpoint, files)

    monkeypatch.setattr(fvtrain.Checkpoint, "verify", renaming)
    assert "rotated away" in cli("export", "out", "--output", "model", status=2).err


def no_links(*_):
    raise OSError(18, "Invalid cross-device link")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "fate"),
    [
        (("--from", "base"), "rotated"),
        (("--from", "base"), "on another disk"),
        (("--from", "base"), "trained anew"),
        (("--from", "base"), "pruned"),
        (("--set", "plugins.wan.roles.student.weights=base/latest/student.safetensors"), "rotated"),
        (("--set", "plugins.stored_weights.roles.student=base/latest/student.safetensors"), "gone"),
    ],
)
def test_a_run_outlives_the_run_that_it_stands_on(cli, monkeypatch, start, fate):
    train(FINETUNE, "base", *ROTATING, stop_after=1)
    if fate == "on another disk":
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    job = (FINETUNE, *start, *flags(quick("run.steps=2", "plugins.lora.rank=2")), "--output")
    cli(*job, "whole")
    cli(*job, "out", "--stop-after", 1)
    if fate == "rotated":
        cli("resume", "base")
    elif fate == "pruned":
        Path("base/latest/student.safetensors").unlink()
    else:
        shutil.rmtree("base")
    if fate == "trained anew":
        train(FINETUNE, "base", "run.seed=1", stop_after=1)
    shutil.copytree("out", "copy", symlinks=True)
    cli(*job, "out", "--resume")
    assert_same_run("whole", "out")
    shutil.rmtree("out")
    cli("resume", "copy")
    assert_same_run("whole", "copy")
    cli("export", "copy", "--format", "comfy", "--output", "model")


@pytest.mark.parametrize("rank", [2, 8])
def test_a_resume_with_other_shapes_is_refused(cli, rank):
    train(FINETUNE, "out", "plugins.lora.rank=4", stop_after=1)
    before = saved_weights("out")
    changed = ("--allow-changes", "--set", f"plugins.lora.rank={rank}")
    assert "has the shape [4, " in cli("resume", "out", *changed, status=2).err
    assert identical(before, saved_weights("out"))


def test_a_resume_with_another_optimizer_is_refused(cli):
    train(FINETUNE, "out", stop_after=1)
    muon = flags(["plugins.muon={}", "roles.student.optimizer=muon"])
    assert "the state of adamw" in cli("resume", "out", "--allow-changes", *muon, status=2).err


CLOSING = "plugins.before_after={enabled=true, samples=48}"


def test_the_closing_table_never_takes_a_later_checkpoint_for_the_start(cli):
    train(FINETUNE, "base", "run.steps=2", stop_after=1)
    train(
        FINETUNE,
        "out",
        "run.steps=2",
        CLOSING,
        "plugins.stored_weights.runs=['base']",
        stop_after=1,
    )
    cli("resume", "base")
    assert "shows no start" in cli("resume", "out").err
    assert list(json.loads(Path("out/samples/scores.json").read_text())) == ["after"]


def test_a_plugins_file_can_be_edited_while_the_run_trains():
    editing = "        open(__file__, 'a').write('#')\n        return {"
    Path("lab.py").write_text((LAB % 1).replace("        return {", editing))
    train(FINETUNE, "out", "run.steps=1", CLOSING, "plugins.lab.plugin_file=lab.py:Lab")
    assert "before" in json.loads(Path("out/samples/scores.json").read_text())


class Spy:
    kind = "observer"
    seen = []

    @fvtrain.hookimpl
    def load_data(self, batch):
        self.seen += batch.positions


@pytest.mark.slow
def test_a_resume_with_another_batch_goes_on_from_its_place_in_the_data():
    Spy.seen.clear()
    for stop, batch, updates in ((1, 3, 1), (2, 1, 1), (3, 1, 1), (4, 2, 2)):
        sizes = ("run.steps=4", f"run.global_batch={batch}", f"run.critic_updates={updates}")
        recipe = fvtrain.load_recipe(one_block("dmd"), quick(*sizes, "plugins.spy={}"))
        recipe.values["plugins"] = {"spy": {}} | recipe.values["plugins"]
        recipe.classes["spy"] = Spy
        fvtrain.train(recipe, "out", resume="auto", stop_after=stop, allow_changes=True)
    assert Spy.seen == list(range(6 + 2 + 2 + 6))


LAB = """
from fvtrain import hookimpl
class Lab:
    kind = "model"
    @hookimpl
    def student_loss(self, run):
        return {"lab": %d * next(iter(run.roles["student"].parameters.values())).sum()}
"""


def test_a_run_keeps_the_code_of_its_plugins_and_notices_an_edit(cli):
    Path("lab.py").write_text(LAB % 1)
    named = "plugins.lab.plugin_file=lab.py:Lab"
    train(FINETUNE, "whole", named)
    train(FINETUNE, "out", named, stop_after=1)
    Path("lab.py").write_text(LAB % 2)
    assert "plugins.lab.plugin_sha256" in cli("resume", "out", "--set", named, status=2).err
    with pytest.raises(UsageError, match="plugin_sha256"):
        train(FINETUNE, "out", named, resume=True)
    sample = ("sample", "out", "--prompt", "a red disc moving left", "--output", "videos")
    assert "has been edited" in cli(*sample, "--set", named, status=2).err
    cli(*sample, "--set", named, "--unset", "plugins.lab.plugin_sha256")

    advice = cli("resume", "out", status=2).err.split()[-1]
    assert advice == cli(*sample, status=2).err.split()[-1]
    cli("resume", "out", "--set", advice)
    assert_same_run("whole", "out")


def test_a_stored_run_keeps_the_defaults_that_it_began_with():
    class First:
        class Options(fvtrain.Options):
            retuned: int = 1

        def __init__(self, options):
            self.options = options

    class Second(First):
        earlier_defaults = {"added": False}

        class Options(fvtrain.Options):
            retuned: int = 2
            added: bool = True

    def options_with(plugin, folder, **how):
        recipe = fvtrain.load_recipe(LINE, quick("plugins.lab={}"))
        recipe.classes["lab"] = plugin
        return fvtrain.train(recipe, folder, **how).plugins["lab"].table

    options_with(First, "out", stop_after=1)
    assert options_with(Second, "out", resume=True) == {"retuned": 1, "added": False}
    assert options_with(Second, "new", stop_after=1) == {"retuned": 2, "added": True}
