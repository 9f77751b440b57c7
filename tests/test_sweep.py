"""`sweep` trains and scores each run as it would be alone, whatever happens to the others."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_flatten_with_path

from fvtrain import UsageError, load_recipe
from fvtrain.system.outputs import claimed
from fvtrain_plugins.launch.submission import Submission
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.array import Array
from fvtrain_plugins.sweeping.checks import Checked, check_trials
from fvtrain_plugins.sweeping.design import Design
from fvtrain_plugins.sweeping.local import find_slots
from fvtrain_plugins.sweeping.options import SweepOptions
from fvtrain_plugins.sweeping.sweep import sweep
from helpers import ROOT, assert_same_run, flags, identical, plugin, quick, read_log, train
from processes import CONTEXT, command, free_port
from sample_plugins import LINE
from shallow import one_block

pytestmark = pytest.mark.slow
LR = "roles.student.lr"
# While the file `armed` exists, it does `what` in step 2.
TROUBLE = """
import errno, os, time
from pathlib import Path
import torch
from fvtrain import Options, hookimpl

class Trouble:
    class Options(Options):
        what: str = "nothing"

    def __init__(self, options):
        self.what = options.what

    @hookimpl
    def student_loss(self, run):
        if run.step != 2:
            return None
        assert not hasattr(torch, "left_by_a_run") or self.what == "wait"
        if not Path("armed").exists():
            return None
        torch.left_by_a_run = True
        with Path("reached").open("a") as file:
            print(os.getpid(), file=file)
        match self.what:
            case "wait":
                while not run.stop_requested:
                    time.sleep(0.01)
            case "raise":
                1 / 0
            case "kill":
                os.kill(os.getpid(), 9)
            case "full":
                raise OSError(errno.ENOSPC, "No space left on device")
            case "stop":
                run.stop_requested = True
            case "poison":
                return {"nan": run.roles["student"].module.bias.sum() * float("nan")}
"""
TROUBLED = "plugins.trouble.plugin_file=trouble.py:Trouble"
WAITING = (TROUBLED, "plugins.trouble.what=wait")


def _command_into(folder, environment, arguments):
    os.environ.update(environment)
    for descriptor, name in enumerate(("out", "err"), 1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    command(*arguments)


@pytest.fixture
def cli(cli, tmp_path_factory):
    """As the usual one, but a sweep starts anew, as forks of this process could not train."""

    def run(*arguments, status=0):
        if arguments[0] != "sweep":
            return cli(*arguments, status=status)
        folder = tmp_path_factory.mktemp("printed")
        process = CONTEXT.Process(target=_command_into, args=(folder, dict(os.environ), arguments))
        process.start()
        process.join(300)
        process.kill()
        printed = SimpleNamespace(**{path.name: path.read_text() for path in folder.iterdir()})
        assert process.exitcode == status, printed
        return printed

    return run


@pytest.fixture
def trouble():
    Path("trouble.py").write_text(TROUBLE)
    Path("armed").touch()


def sweep_of(recipe, *overrides):
    return ["sweep", recipe, *flags(quick(*overrides)), "--output", "out"]


def states():
    runs = record.read(Path("out")).runs
    return [record.outcome_of(Path("out", run.folder)).state for run in runs]


def reached(count, process):
    """The ids of the workers in step 2, once there are `count`."""
    deadline = time.monotonic() + 300
    while not Path("reached").exists() or len(Path("reached").read_text().split()) < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return Path("reached").read_text().split()


def whole_state(folder):
    dcp_to_torch_save(Path(folder, "latest", "resume"), "state.pt")
    leaves, _ = tree_flatten_with_path(torch.load("state.pt"))
    return {str(path): tensor for path, tensor in leaves}


def scores_in(path):
    rows = json.loads(Path(path).read_text())["scores"]
    return {label: row | {"seconds": 0} for label, row in rows.items()}


def test_each_run_equals_the_one_alone_also_after_a_kill(cli, trouble):
    recipe = one_block("dmd")
    settings = (*WAITING, "checkpoint={every=1, background=false}", "plugins.ema.start=1")
    arguments = [*sweep_of(recipe, *settings), "--grid", f"{LR}=1e-4,1e-3", "--no-eval"]
    process = subprocess.Popen(
        [sys.executable, "-m", "fvtrain", *arguments, "--seeds=2", "--jobs=2"]
    )
    workers = reached(2, process)
    assert "another fvtrain command is using" in cli(*arguments, status=2).err
    process.kill()
    process.wait()
    deadline = time.monotonic() + 30
    for worker in workers:
        command = ["ps", "-o", "stat=", "-p", worker]
        while subprocess.run(command, capture_output=True, check=False).stdout[:1] not in b"Z":
            assert time.monotonic() < deadline, "a worker has outlived the sweep"
    assert states() == ["unfinished"] * 2 + ["not started"] * 2

    Path("armed").unlink()
    cli(*arguments, "--seeds=2")
    assert "resumed after step 1" in Path("out/lr=0.001_seed=0/console.log").read_text()
    seen = []
    for run in record.read(Path("out")).runs:
        point = (f"{LR}={run.setting[LR]}", f"run.seed={run.seed}")
        cli(recipe, *flags(quick(*settings, *point)), "--output", run.folder)
        assert_same_run(run.folder, f"out/{run.folder}")
        state = whole_state(run.folder)
        assert any("exp_avg_sq" in name for name in state)
        assert identical(state, whole_state(f"out/{run.folder}"))
        assert not any(identical(state, other) for other in seen)
        seen.append(state)


def test_it_goes_on_after_any_failure_and_retries_all_but_the_diverged(cli, trouble):
    grid = "plugins.trouble.what=poison,raise,kill,full,stop,nothing"
    arguments = [*sweep_of(LINE, TROUBLED), "--grid", grid, "--jobs", 1]
    printed = cli(*arguments, status=1)
    assert states() == ["diverged", "failed", "failed", "failed", "diverged", "finished"]
    assert printed.err.count("has no judge") == 1
    for reason in ("non-finite gradient", "ZeroDivisionError", "killed", "No space", "stopped it"):
        assert reason in printed.out
    assert "Traceback" in Path("out/what=raise_seed=0/console.log").read_text()
    assert "Traceback" not in printed.err and "step 3/3" not in printed.out

    Path("armed").unlink()
    assert "3 to do" in cli(*arguments).out
    assert states() == ["diverged", "finished", "finished", "finished", "diverged", "finished"]
    assert_same_run("out/what=kill_seed=0", "out/what=nothing_seed=0")
    assert "0 to do" in cli(*arguments).out
    Path("out/what=kill_seed=0/latest").unlink()  # as if it had been killed at its very end
    cli(*arguments)
    assert_same_run("out/what=kill_seed=0", "out/what=nothing_seed=0")


def test_a_run_ends_as_a_process_does(cli):
    Path("untidy.py").write_text(
        "import atexit\n"
        "from fvtrain import hookimpl\n"
        "class Untidy:\n"
        "    @hookimpl\n"
        "    def on_start(self, run):\n"
        "        Untidy.file = (run.directory / 'notes').open('w')\n"
        "        atexit.register(Untidy.file.write, 'never closed')\n"
    )
    cli(*sweep_of(LINE, "plugins.untidy.plugin_file=untidy.py:Untidy"))
    assert Path("out/seed=0/notes").read_text() == "never closed"


def test_ctrl_c_saves_and_starts_no_more(cli, trouble):
    arguments = [*sweep_of(LINE, *WAITING), "--seeds=2", "--jobs=1"]
    process = subprocess.Popen([sys.executable, "-m", "fvtrain", *arguments])
    reached(1, process)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert states() == ["unfinished", "not started"]
    assert Path("out/seed=0/latest").readlink().name == "checkpoint_step_00002"


def test_runs_are_scored_as_eval_would_and_only_once(cli):
    arguments = [*sweep_of(one_block("dmd"), "run.steps=1"), "--seeds", 2, "--schedule", "F"]
    assert "at least 48" in cli(*arguments, "--samples", 4, status=2).err
    assert "run.seed=0: " in cli(*arguments, "--schedule", "FPPP", status=2).err
    assert not Path("out").exists()
    assert "fvtrain report out " in cli(*arguments, "--samples", 48).out
    assert "0 to do" in cli(*arguments, "--samples", 48).out

    scoring = ["--schedule", "F", "--samples", 48]
    Path("empty").mkdir()
    assert "error: empty: " in cli("eval", "out", "empty", *scoring, status=2).err
    assert not Path("out/seed=0/eval/eval_001.json").exists()
    both = json.loads(cli("eval", "out", "--json", "out/seed=1", *scoring, "--output", "all").out)
    assert list(both) == ["out/seed=0", "out/seed=1"]
    for run in ("seed=0", "seed=1"):
        alone = json.loads(cli("eval", f"out/{run}", *scoring, "--json", "--output", run).out)
        assert both[f"out/{run}"]["F"]["error"] == alone["F"]["error"]
        assert scores_in(f"out/{run}/eval/eval_000.json") == scores_in(f"{run}/eval_000.json")
        assert scores_in(f"all/{run}/eval_000.json") == scores_in(f"{run}/eval_000.json")
    assert both["out/seed=0"]["F"]["error"] != both["out/seed=1"]["F"]["error"]

    table = cli("eval", "out", "--schedule", "FF", "--samples", 48).out.splitlines()
    assert [line.split()[:2] for line in table[1:]] == [["out/seed=0", "FF"], ["out/seed=1", "FF"]]
    cli(*arguments, "--samples", 48)  # makes its scores the latest again, without sampling
    first, _, again = sorted(Path("out/seed=0/eval").glob("*.json"))
    assert first.read_text() == again.read_text()


def test_a_program_that_has_computed_can_sweep(monkeypatch):
    monkeypatch.delattr(os, "fork")  # its threads would be missing in a fork
    overrides = ["run.steps=1"]
    result = sweep(SweepOptions(recipe=LINE, overrides=overrides, output=Path("out"), scoring=None))
    assert (result.status, states()) == (0, ["finished"])
    with pytest.raises(UsageError, match="--grid needs KEY=V1,V2"):
        sweep(SweepOptions(recipe=LINE, grid=["lr"]))


def test_the_scores_of_before_after_are_not_made_again(cli):
    closing = ("plugins.before_after={enabled=true, samples=48}", "plugins.ema.start=0")
    cli(*sweep_of(one_block("dmd"), *closing), "--samples", 48)
    stored = json.loads(Path("out/seed=0/eval/eval_000.json").read_text())["scores"]
    assert stored == json.loads(Path("out/seed=0/samples/scores.json").read_text())["after"]
    cli("eval", "out/seed=0", "--samples", 48)
    for label, row in scores_in("out/seed=0/eval/eval_001.json").items():
        assert row == pytest.approx(stored[label] | {"seconds": 0}, rel=1e-5)


def test_a_local_plugin_scores_by_features(cli):
    own = (plugin("colour", "MeanColour"), "plugins.scores={siglip=false, cache='cache'}")
    arguments = [*sweep_of(one_block("dmd"), "run.steps=1", *own), "--prompts", "prompts.txt"]
    Path("prompts.txt").write_text("a red disc moving left\n")
    assert "two or more prompts" in cli(*arguments, status=2).err
    Path("prompts.txt").write_text("a red disc moving left\na green ring moving down\n")
    cli(*arguments)
    stored = json.loads(Path("out/seed=0/eval/eval_000.json").read_text())
    assert "kernel_distance" in stored["scores"]["F"] and stored["options"]["set"] == []
    Path("prompts.txt").write_text("a red disc moving left\na blue ring moving up\n")
    assert "1 to do" in cli(*arguments, "--dry-run").out


def test_each_run_gets_its_own_gpus(monkeypatch):
    def gpus(*overrides, **options):
        runs = [Checked(Path(), load_recipe(LINE, overrides), None, 1, False, {})] * 9
        return find_slots(runs, SweepOptions(recipe=LINE, **options)).gpus

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2,3,4,5")
    assert gpus() == ["7", "2", "3", "4", "5"]
    assert gpus(nproc=2, jobs=3) == ["7,2", "3,4", "7,2"]
    assert gpus("run.device=cpu", jobs=2) == [None, None]
    with pytest.raises(UsageError, match="needs 6 of the GPUs, but 5 are visible"):
        gpus(nproc=6)


def test_an_array_task_saves_is_requeued_alone_and_goes_on(cli, trouble, monkeypatch):
    Path("bin").mkdir()
    for name, body in {"sbatch": r'printf "%s\n" "$@" >asked; echo 41', "sinfo": ""}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    path = f"{Path('bin').resolve()}:{ROOT / 'tests' / 'stand_ins'}:{os.environ['PATH']}"
    monkeypatch.setenv("PATH", path)
    slurm = ["--slurm", "--nodes", 2, "--no-plan", "--jobs", 2, "--", "--time", 5]
    arguments = [*sweep_of(LINE, *WAITING), "--seeds", 3, *slurm]
    assert "submitted array 41" in cli(*arguments).out
    asked = Path("asked").read_text().splitlines()
    assert {"--array=0-2%2", "--nodes=2", "--gpus-per-node=1", "--time"} <= set(asked)

    Path("trouble.py").write_text("edited while the array waits")
    script = asked[asked.index(str(ROOT / "scripts/slurm.sh")) :]
    task = {"SLURM_JOB_ID": "43", "SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "1"}
    environment = os.environ | task | {"TMPDIR": str(Path.cwd()), "MASTER_PORT": str(free_port())}
    job = subprocess.Popen(script, env=environment)
    reached(2, job)
    job.send_signal(signal.SIGUSR1)
    job.wait()
    assert Path("requeued").read_text() == "41_1\n"
    assert states() == ["not started", "unfinished", "not started"]
    assert "stopped after step 2" in Path("out/seed=1/slurm/rank_0.log").read_text()

    Path("trouble.py").write_text(TROUBLE)
    Path("armed").unlink()
    cli("sweep", "--task", "--output", Path("out/seed=1").resolve())
    assert states() == ["not started", "finished", "not started"]
    train(LINE, "alone", "run.seed=1")
    assert read_log("out/seed=1")[-1]["fit"] == pytest.approx(read_log("alone")[-1]["fit"], 1e-4)
    cli(*arguments)
    assert "--array=0-1%2" in Path("asked").read_text().splitlines()


def test_an_array_is_planned_once_for_each_size(capsys):
    submission = Submission(source=None, nodes=1, gpus_per_node=1)
    grid = [f"{LR}=1e-4,1e-3", "run.global_batch=1,2"]
    options = SweepOptions(recipe=one_block("finetune"), grid=grid, seeds=2, slurm=submission)
    design = Design(options)
    runs = check_trials(design.trials, design.placed_in(Path("out"))[1], options)
    assert "--array=0-7" in Array(runs, Path("out"), submission, None).command
    assert capsys.readouterr().out.count("it fits") == 2


def test_a_run_that_another_command_is_training_is_left_alone(cli):
    cli(*sweep_of(LINE))
    with claimed(Path("out/seed=0")):
        assert "is using" in cli("sweep", "--task", "--output", "out/seed=0", status=2).err
    assert states() == ["finished"]
