"""Jobs on the real Slurm of `scripts/local_slurm.sh`. Its GPUs are pretence, so ranks use CPUs."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import MAIN, ROOT, assert_same_run, flags, plugin, quick, read_log, train
from processes import on_ranks
from shallow import shallow

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
SCRIPT = str(ROOT / "scripts" / "slurm.sh")
TWO_NODES = ("--nodes", 2, "--gpus-per-node", 1)


def slurm(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, [p.read_text() for p in Path().rglob("*.out")]
        time.sleep(0.5)


def ending_of(job):
    """Its final state, and how often it was requeued."""
    wait_until(lambda: not slurm("squeue", "--noheader", "--jobs", job))
    return field(job, "JobState"), int(field(job, "Restarts"))


def stand_in(body):
    """The setting that makes a shell script take fvtrain's place."""
    Path("stand_in").write_text(f"#!/bin/bash\n[[ $1 == --help ]] && exit\n{body}\n")
    Path("stand_in").chmod(0o755)
    return "FVTRAIN=./stand_in"


def submitted(cli, *arguments):
    return re.search(r"submitted job (\d+)", cli("submit", *arguments).out)[1]


def test_a_job_is_requeued_at_its_limit_and_ends_as_an_unbroken_run(cli):
    settings = ("run={steps=20, device='cpu'}", "plugins.ema.start=2")
    slow = plugin("slow", "Slow")
    arguments = (shallow(MAIN), *flags(quick(*settings, slow)), *TWO_NODES, "--output", "out")
    job = submitted(cli, *arguments, "--", "--time", 1)
    state, restarts = ending_of(job)
    printed = Path(f"out/slurm/{job}.out").read_text()
    assert (state, restarts > 0) == ("COMPLETED", True), printed
    assert "2 ranks on 2 nodes" in printed and "resumed after step" in printed
    assert field(job, "NumCPUs") == "16" and field(job, "MinMemoryNode") == "17G"
    on_ranks(2, train, shallow(MAIN), "whole", *settings)
    assert_same_run("whole", "out")


def test_a_sweeps_array_is_requeued_task_by_task_and_scored(cli):
    settings = ("run={steps=20, device='cpu'}", "plugins.ema.start=2")
    sweep = ["sweep", shallow("dmd"), *flags(quick(*settings, plugin("slow", "Slow")))]
    cli(*sweep, "--seeds", 2, "--samples", 48, "--output", "out", "--slurm", "--", "--time", 1)
    wait_until(lambda: not slurm("squeue", "--noheader"))
    for seed in (0, 1):
        assert "resumed after step" in Path(f"out/seed={seed}/slurm/rank_0.log").read_text()
        assert Path(f"out/seed={seed}/eval/eval_000.json").is_file()
        train(shallow("dmd"), f"alone_{seed}", *settings, f"run.seed={seed}")
        assert_same_run(f"alone_{seed}", f"out/seed={seed}")


def test_scancel_with_term_saves_and_stays_cancelled(cli):
    settings = quick("run={steps=1000, device='cpu'}", plugin("slow", "Slow"))
    job = submitted(
        cli, shallow("finetune"), *flags(settings), *TWO_NODES, "--output", "out", "--no-plan"
    )
    log = Path("out/train_log.jsonl")
    wait_until(lambda: log.exists() and log.stat().st_size)
    slurm("scancel", "--batch", "--signal=TERM", job)
    assert ending_of(job) == ("COMPLETED", 0)
    assert Path("out/latest").readlink().name == f"checkpoint_step_{len(read_log('out')):05d}"


@pytest.mark.parametrize(
    "request_",
    [
        "--gpus-per-node=2",
        "--gres=gpu:2 --cpus-per-gpu=3",
        "--gpus=4 --exclusive",
        "--ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=2",
        "--gpus-per-node=2 --export=NONE",
    ],
)
@pytest.mark.parametrize("program", ["sbatch --wait", "salloc"])
def test_however_gpus_are_asked_for_each_rank_sees_all_of_its_nodes(program, request_):
    if program == "salloc" and "--export" in request_:
        pytest.skip("salloc has no --export")
    shows = stand_in('echo "$RANK $LOCAL_RANK $WORLD_SIZE $SLURM_STEP_GPUS"')
    slurm(
        *program.split(), "--nodes=2", *request_.split(), SCRIPT, shows, "FVTRAIN_LOGS=logs", "dmd"
    )
    seen = [Path(f"logs/rank_{rank}.log").read_text() for rank in range(4)]
    assert seen == [f"{rank} {rank % 2} 4 0,1\n" for rank in range(4)]


def test_a_save_that_overruns_is_cut_short_by_a_requeue_and_not_by_the_limit():
    stuck = stand_in("if [[ -e began ]]; then exit 0; fi; touch began; exec sleep 600")
    job = slurm(
        "sbatch", "--parsable", "--gpus-per-node=1", "--time=1", SCRIPT, stuck, "dmd"
    ).strip()
    assert ending_of(job) == ("COMPLETED", 1)
    assert "no time is left to save" in Path(f"slurm-{job}.out").read_text()


def test_a_job_that_never_saves_is_not_requeued_for_ever():
    # Python takes the signal although its parent ignores it, as fvtrain does.
    waits = "import signal; signal.signal(signal.SIGUSR1, lambda *_: None); signal.pause()"
    idle = stand_in(f"exec {sys.executable} -c '{waits}'")
    limit = ("--time=10", SCRIPT, "FVTRAIN_SAVE_SECONDS=599")
    job = slurm("sbatch", "--parsable", "--gpus-per-node=1", *limit, idle, "dmd").strip()
    assert ending_of(job) == ("FAILED", 3)
    assert "started 3 times and saved nothing new" in Path(f"slurm-{job}.out").read_text()


def test_a_node_whose_name_is_loopback_gets_the_interface_that_leads_to_the_others():
    """Two nodes on one machine would both say `lo`, so here Slurm's commands are stand-ins."""
    slurm("ip", "link", "add", "cluster0", "type", "veth", "peer", "name", "cluster1")
    slurm("ip", "address", "add", "10.9.0.1/24", "dev", "cluster0")
    slurm("ip", "link", "set", "cluster0", "up")
    stand_ins = shutil.copytree(ROOT / "tests" / "stand_ins", Path.cwd() / "bin")
    scontrol = stand_ins / "scontrol"
    scontrol.write_text(
        scontrol.read_text().replace(r"127.0.0.1\n127.0.0.1", r"localhost\n10.9.0.2")
    )
    settings = (f"PATH={stand_ins}:{os.environ['PATH']}", "SLURM_JOB_ID=5", "HOSTNAME=localhost")
    try:
        slurm("env", *settings, SCRIPT, stand_in('echo "$GLOO_SOCKET_IFNAME"'), "dmd")
    finally:
        slurm("ip", "link", "delete", "cluster0")
    assert Path("slurm-logs/5/rank_0.log").read_text() == "cluster0\n"
