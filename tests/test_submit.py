"""What `submit` checks, and what it asks Slurm for. `test_slurm.py` runs the jobs."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from fvtrain import UsageError
from fvtrain.training.queued_recipe import open_recipe
from fvtrain_plugins.launch.slurm import SAVE_SECONDS, Job, Nodes, script, value_of
from fvtrain_plugins.launch.submission import Submission
from fvtrain_plugins.launch.submit import submit
from fvtrain_plugins.planning import plan
from helpers import ROOT, assert_same_run, flags, quick, train
from released.commands import TINY
from shallow import one_block

SETTINGS = (*TINY, "run.global_batch=4")
JOB = ["finetune", *flags(quick(*SETTINGS)), "--nodes", 2, "--gpus-per-node", 2, "--output", "out"]


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """A login node whose `sbatch` only notes its arguments."""
    programs = {
        "sinfo": r"printf '64 9000 (null)\n12 200000 gpu:a40:2(S:0-1)\n32+ 400000 gpu:a40:4\n'",
        "sbatch": r"printf '%s\n' " + '"$@" >asked; echo "41;cluster"',
    }
    (tmp_path / "bin").mkdir()
    for name, body in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


def queued():
    """The words that `slurm.sh` would give fvtrain."""
    asked = Path("asked").read_text().splitlines()
    return [*asked[asked.index("HF_HUB_OFFLINE=1") + 1 :], "--auto-resume"]


def offer(*rows):
    Path("bin/sinfo").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))


def dry_run(cli, *arguments):
    return shlex.split(cli("submit", "--dry-run", "--no-plan", *arguments).out.splitlines()[-1])


@pytest.mark.slow
def test_it_checks_plans_and_asks_for_cpus_and_memory(cli, cluster):
    said = cli("submit", *JOB, "--", "--time", "10").out
    assert "on 4 × A40:" in said and "it fits" in said and "submitted job 41" in said
    asked = Path("asked").read_text().splitlines()
    end = asked.index(str(ROOT / "scripts/slurm.sh"))
    resources = {"--nodes=2", "--gpus-per-node=2", "--cpus-per-gpu=6", f"--mem={33 * 1024}M"}
    assert resources <= {*asked[:end]} and asked[end - 2 : end] == ["--time", "10"]
    assert "HF_HUB_OFFLINE=1" in asked[end:]
    assert open_recipe(queued()[0], [], []).values["run"]["steps"] == 4


@pytest.mark.slow
def test_a_job_that_would_not_fit_is_not_queued(cli, cluster, monkeypatch):
    monkeypatch.setattr(plan.Planner, "_remedy", lambda *_: None)
    refused = cli("submit", *JOB, "--memory", 2, status=2)
    assert "does not fit" in refused.out and "--no-plan" in refused.err
    assert not Path("asked").exists() and not Path("out").exists()


@pytest.mark.slow
def test_a_rollouts_weights_stay_gathered_if_there_is_room_and_the_user_has_not_said(cli, cluster):
    def queued(*arguments):
        job = [recipe, *flags(quick("run.critic_updates=1", "plugins.rollout.exit_step=0"))]
        return cli("submit", "--dry-run", *job, *JOB[-6:], *arguments).out

    recipe, taken = one_block("dmd"), "--set=roles.student.keep_gathered=true"
    assert taken in queued()
    assert taken not in queued("--set", "roles.student.keep_gathered=false")


@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        (["--mem", "0"], "--mem="),
        (["--mem-per-gpu=9G"], "--mem="),
        (["-c4"], "--cpus-per-gpu"),
        (["--gres=gpu:a40:2"], "--gpus-per-node"),
        (["--gres", "scratch:10"], "nothing"),
    ],
)
def test_the_users_own_options_replace_ours(cli, cluster, own, left_out):
    command = dry_run(cli, *JOB, "--", *own)
    for ours in ("--mem=", "--cpus-per-gpu", "--gpus-per-node"):
        assert any(word.startswith(ours) for word in command) == (ours != left_out)
    assert not Path("asked").exists() and not Path("out").exists()


def test_python_code_can_submit(cluster):
    job = {"source": one_block("finetune"), "nodes": 1, "gpus_per_node": 2, "plan": False}
    assert submit(Submission(**job, output=Path("out"), stop_after=2)) == "41"
    assert queued()[1:] == [
        "--output",
        str(Path("out").resolve()),
        "--stop-after=2",
        "--auto-resume",
    ]
    with pytest.raises(UsageError, match="takes no --output"):
        Submission(**job, resume=True, output=Path("out"))
    with pytest.raises(UsageError, match="doctor takes no --stop-after"):
        Submission(**job, doctor=True, stop_after=2)
    with pytest.raises(UsageError, match="needs a recipe or a run folder"):
        submit(Submission(source=None, nodes=1, gpus_per_node=2))


def test_doctor_knows_the_batch_scripts_margin():
    assert f"\nSAVE_SECONDS={SAVE_SECONDS}\n" in script().read_text()


def test_options_are_found_however_they_are_written():
    for options in (["-p", "a"], ["-pa"], ["--partition=a"], ["-pb", "--partition", "a", "-t1"]):
        assert value_of(options, "--partition", "-p") == "a"
    assert value_of(["--exclusive"], "--exclusive") == "" and value_of(["-t1"], "-p") is None


def test_users_text_stays_text_and_the_layout_follows_the_gpus(cli, cluster):
    Path("lab.toml").write_text("extends = 'finetune'\nparallel = {replicate = 8, shard = 8}")
    text = "plugins.sampler.negative_prompt=$(touch ran); 'a' \"b\" %j"
    command = dry_run(cli, "lab.toml", *JOB[1:-1], "100% done", "--set", text)
    assert {f"--set={text}", "--set=parallel.replicate=1", "--set=parallel.shard=4"} <= {*command}
    assert f"--output={Path.cwd()}/100%% done/slurm/%j.out" in command


def test_what_the_job_would_refuse_is_refused_before_the_queue(cli, cluster):
    def refusal(*arguments):
        return cli("submit", "--no-plan", *arguments, status=2).err

    assert "not a multiple" in refusal(*JOB, "--set", "run.global_batch=6")
    assert "Did you mean 'steps'" in refusal(*JOB, "--set", "run.stpes=1")
    assert "has 8 GPUs" in refusal(*JOB, "--gpus-per-node", 8)
    assert "before the --" in refusal(*JOB, "--", "-N4")
    assert "needs the profiler" in refusal(*JOB, "--nsys")
    assert "--stop-after" in refusal(*JOB, "--stop-after", 1, "--set", "checkpoint.enabled=false")
    Path("p.txt").write_text("a cat")
    real = ("wan/dmd", "--nodes", 1, "--gpus-per-node", 2, "--set", "plugins.prompts.path=p.txt")
    assert "first run `fvtrain fetch`" in refusal(*real)
    train("finetune", "out", *SETTINGS, stop_after=1)
    assert "run.seed: 0 -> 1" in refusal(*JOB, "--set", "run.seed=1")
    assert not Path("asked").exists()


def test_a_run_folder_is_submitted_to_go_on(cli, cluster):
    train("finetune", "out", *TINY, stop_after=1)
    size = ("--nodes", 2, "--gpus-per-node", 1)
    assert dry_run(cli, "out", *size)[-2:] == ["resume", str(Path("out").resolve())]
    cli("resume", "out")
    assert "nothing to submit" in cli("submit", "out", *size).out


ONE_GPU = ("--nodes", 1, "--gpus-per-node", 1, "--no-plan")
SCALED = """
from fvtrain import hookimpl
class Scaled:
    @hookimpl
    def student_loss(self, run):
        return {"scaled": %s * next(iter(run.roles["student"].parameters.values())).sum()}
"""


def test_a_job_trains_what_was_submitted_whatever_happens_while_it_waits(cli, cluster):
    recipe = one_block("finetune")
    earlier = ("run.steps=2", "checkpoint.keep=1", "checkpoint.every=1")
    train(recipe, "earlier", *earlier, stop_after=1)
    Path("lab.py").write_text(SCALED % 2)
    text = f"extends = '{recipe}'\nplugins.lab.plugin_file = 'lab.py:Scaled'\nroles.student.lr = "
    Path("lab.toml").write_text(text + "1e-3")
    job = ("lab.toml", "--from", "earlier", *flags(quick("run.steps=2")))
    cli(*job, "--output", "at_once")
    cli("submit", *job, *ONE_GPU, "--output", "out")

    Path("lab.toml").write_text(text + "5e-2")
    Path("lab.py").write_text(SCALED % 3)
    cli("resume", "earlier")
    cli(*queued(), "--stop-after", 1)
    assert "resumed after step 1" in cli(*queued()).err
    assert_same_run("at_once", "out")

    Path("lab.toml").write_text(text + "1e-3")
    Path("lab.py").write_text(SCALED % 2)
    assert "nothing to submit" in cli("submit", *job, *ONE_GPU, "--output", "out").out


def test_a_job_holds_the_base_of_its_start_and_can_start_over(cli, cluster):
    recipe, lora = one_block("finetune"), ("run.steps=1", "plugins.lora.rank=2")
    train(recipe, "base", "run.steps=1")
    train(recipe, "adapter", *lora, "plugins.stored_weights.runs=['base']")
    job = (recipe, "--from", "adapter", *flags(quick(*lora)))
    cli(*job, "--output", "at_once")
    cli("submit", *job, *ONE_GPU, "--output", "out")
    cli(*queued())
    shutil.rmtree("out/checkpoint_final")  # as if it had died before its first save
    Path("out/latest").unlink()
    cli("submit", *job, *ONE_GPU, "--output", "out")
    for name in ("base", "adapter"):
        shutil.rmtree(name)
    cli(*queued())
    assert_same_run("at_once", "out")


def test_a_run_that_is_submitted_to_go_on_keeps_its_plugins_code(cli, cluster):
    Path("lab.py").write_text(SCALED % 2)
    named = "plugins.lab.plugin_file=lab.py:Scaled"
    train(one_block("finetune"), "whole", named)
    train(one_block("finetune"), "out", named, stop_after=1)
    cli("submit", "out", "--set", named, *ONE_GPU)
    Path("lab.py").write_text(SCALED % 3)
    cli(*queued())
    assert_same_run("whole", "out")


def test_a_job_that_waits_for_another_starts_from_its_end(cli, cluster):
    recipe = one_block("finetune")
    train(recipe, "earlier", "run.steps=2", stop_after=1)
    job = (recipe, "--from", "earlier/latest", *flags(quick("run.steps=1")), "--output", "out")
    cli("submit", *job, *ONE_GPU, "--", "--dependency=afterok:7")
    cli("resume", "earlier")
    assert "checkpoint_final, step 2" in cli(*queued()).err


def test_a_job_whose_data_has_changed_is_refused(cli, cluster):
    Path("p.txt").write_text("a red disc moving left")
    job = (one_block("dmd"), *flags(quick("plugins.prompts.path=p.txt")), "--output", "out")
    cli("submit", *job, *ONE_GPU)
    Path("p.txt").write_text("a blue disc moving left")
    assert "changed since the job was submitted" in cli(*queued(), status=2).err


def test_a_job_is_sized_by_the_nodes_that_it_will_get(cli, cluster, monkeypatch):
    def asked(*options):
        return {*dry_run(cli, *JOB, "--", *options)}

    offer("16 1000000 gpu:h100:8 big*", "4 64000 gpu:t4:2 teach")
    assert {"--cpus-per-gpu=8", f"--mem={96 * 1024}M"} <= asked()
    assert {"--cpus-per-gpu=2", "--mem=64000M"} <= asked("-p", "teach", "--gres=gpu:t4:2")
    assert {"--cpus-per-gpu=8"} <= asked("-p", "big,teach", "--gpus-per-node=h100:2")
    monkeypatch.setenv("SBATCH_PARTITION", "teach")
    assert "--mem=64000M" in asked()


def test_a_job_that_needs_more_than_any_node_has_is_refused():
    job, nodes = Job("a", 1, 2, [], Path("out"), []), Nodes(8, frozenset({2048, 8192}), frozenset())
    assert "--mem=6144M" in job.command(3.0, nodes)
    with pytest.raises(UsageError, match=r"needs 10 GiB.*the largest has 8.*--mem=0"):
        job.command(5.0, nodes)
