"""Jobs that are killed, signalled, stalled or poisoned, in real processes."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from fvtrain_plugins.launch.watchdog import Watchdog
from helpers import (
    MAIN,
    ROOT,
    assert_close_logs,
    assert_same_run,
    flags,
    plugin,
    quick,
    read_log,
    train,
)
from processes import command, finish, free_port, on_ranks, start
from sample_plugins import LINE
from shallow import one_block

pytestmark = pytest.mark.slow
FINETUNE = one_block("finetune")
KILLS = int(os.environ.get("FVTRAIN_KILLS", "3"))
FVTRAIN = str(Path(sys.executable).with_name("fvtrain"))


def faulty(what, rank=1, *overrides, recipe=FINETUNE):
    fault = (plugin("fault", "Fault"), f"plugins.fault={{what='{what}', rank={rank}}}")
    return recipe, *flags(quick("checkpoint.every=1", *fault, *overrides)), "--output", "out"


def newest():
    return Path("out/latest").resolve().name


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_main_job_survives_kills_at_random_moments():
    overrides = (f"run.steps={2 * KILLS}", "checkpoint.every=1", "plugins.ema.start=2")
    recipe = one_block(MAIN)
    train(recipe, "whole", *overrides, "checkpoint.every=0")
    chance, config = random.Random(0), Path("out/train_config.json")

    def last_start():
        return config.exists() and config.stat().st_mtime_ns

    for _ in range(KILLS):
        before = last_start()
        (rank,) = start(
            1, command, recipe, *flags(quick(*overrides)), "--output", "out", "--auto-resume"
        )
        wait_for(lambda rank=rank, before=before: last_start() != before or not rank.is_alive())
        time.sleep(chance.uniform(0.1, 1.0))
        rank.kill()
        rank.join()
    train(recipe, "out", *overrides, resume="auto")
    assert_same_run("whole", "out")


def test_a_kill_in_mid_save_leaves_the_last_checkpoint():
    assert finish(start(1, command, *faulty("kill_in_save", 0)))[0] == [-signal.SIGKILL]
    assert any(Path("out").glob(".saving*"))
    assert newest() == "checkpoint_step_00001"
    train(FINETUNE, "out", resume=True)
    train(FINETUNE, "whole")
    assert_same_run("whole", "out")


def test_a_signal_to_one_rank_saves_on_all():
    assert finish(start(2, command, *faulty("SIGTERM", 1, "checkpoint.every=0")))[0] == [0, 0]
    assert newest() == "checkpoint_step_00002"


def test_a_non_finite_gradient_on_one_rank_stops_all():
    codes, errors = finish(start(2, command, *faulty("poison")))
    assert codes == [1, 1]
    assert all("non-finite gradient in role student at step 2" in error for error in errors)
    assert newest() == "checkpoint_step_00001"


def test_a_stall_names_rank_step_and_hook():
    arguments = faulty("stall", 1, "plugins.watchdog.timeout=4", recipe=LINE)
    codes, errors = finish(start(2, command, *arguments))
    assert all(codes)
    assert "rank 1 stalled for 4 s at step 2, in fault.before_step" in errors[1]
    assert newest() == "checkpoint_step_00001"


def test_a_job_that_was_suspended_is_not_taken_for_stalled():
    ticks, now = [], [0.0]

    def wait(seconds):
        ticks.append(seconds)
        now[0] += 3600 if len(ticks) == 2 else seconds
        return len(ticks) > 3

    watchdog = Watchdog(Watchdog.Options(timeout=60))
    watchdog.finished = Mock(wait=wait)
    with patch("time.monotonic", lambda: now[0]), patch("os._exit") as leave:
        watchdog._watch(Mock(regions_entered=1, regions=[]))
    leave.assert_not_called()


def test_a_mistake_that_only_rank_0_can_see_ends_all_ranks_alike():
    codes, errors = finish(start(2, command, FINETUNE, "--resume"))
    assert codes == [2, 2]
    assert all("nothing to resume" in error and "Traceback" not in error for error in errors)


def _torchrun(*arguments):
    from torch.distributed.run import main

    main(arguments)


def test_nproc_ends_the_job_when_a_rank_fails_and_torchrun_resumes_it():
    failing = [FVTRAIN, *faulty("raise", recipe=LINE), "--nproc", "2"]
    failed = subprocess.run(failing, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "in plugin 'fault', hook before_step, at step 2" in failed.stderr
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    on_ranks(1, _torchrun, *job, "-m", "fvtrain", *faulty("nothing", recipe=LINE), "--resume")
    train(LINE, "whole")
    assert_close_logs("whole", "out")


@pytest.fixture
def slurm(tmp_path):
    """The environment of a login node whose Slurm commands are stand-ins."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
    path = f"{ROOT / 'tests' / 'stand_ins'}:{kept['PATH']}"
    return kept | {
        "PATH": path,
        "FVTRAIN": FVTRAIN,
        "TMPDIR": str(tmp_path),
        "MASTER_PORT": str(free_port()),
    }


SCRIPT = ROOT / "scripts" / "slurm.sh"


def test_slurm_saves_requeues_and_resumes(slurm):
    overrides = ("run.steps=12", "run.global_batch=2")
    waiting = (plugin("fault", "Fault"), "plugins.fault.what=await_signal")
    arguments = [LINE, *flags(quick(*overrides, *waiting)), "--output", "out"]
    batch_job = subprocess.Popen([SCRIPT, *arguments], env=slurm | {"SLURM_JOB_ID": "77"})
    log = Path("out/train_log.jsonl")
    wait_for(lambda: batch_job.poll() is not None or (log.exists() and log.stat().st_size))
    batch_job.send_signal(signal.SIGUSR1)
    assert batch_job.wait() == 0
    assert Path("requeued").read_text() == "77\n"
    assert newest() == f"checkpoint_step_{len(read_log('out')):05d}"

    subprocess.run([SCRIPT, "--jobid", "77", *arguments], env=slurm, check=True)
    assert Path("requeued").read_text() == "77\n"
    assert "resumed after step" in Path("slurm-logs/77/rank_0.log").read_text()
    train(LINE, "whole", *overrides)
    assert_close_logs("whole", "out", 1e-3)


def test_slurm_runs_a_command_with_no_flag_added(slurm):
    one_rank = slurm | {"SLURM_JOB_ID": "79", "FVTRAIN_RANKS_PER_NODE": "1"}
    subprocess.run([SCRIPT, "recipes"], env=one_rank, check=True)
    assert "predictor_v4_joint" in Path("slurm-logs/79/rank_0.log").read_text()


def test_slurm_gives_each_rank_its_place_log_and_triton_cache(slurm):
    Path("show").write_text(
        '#!/bin/sh\necho "$RANK/$WORLD_SIZE $MASTER_ADDR $TRITON_CACHE_DIR $*"; exit 5'
    )
    Path("show").chmod(0o755)
    inside_salloc = slurm | {"SLURM_JOB_ID": "78", "FVTRAIN": "./show"}
    assert subprocess.run([SCRIPT, "my recipe.toml"], env=inside_salloc).returncode == 5
    for rank in (0, 1):
        line = Path(f"slurm-logs/78/rank_{rank}.log").read_text()
        assert line.startswith(f"{rank}/2 127.0.0.1 ")
        assert line.endswith(f"/78/{rank} my recipe.toml --auto-resume\n")
    assert not Path("requeued").exists()
    outside = subprocess.run([SCRIPT, FINETUNE], env=slurm, capture_output=True, text=True)
    assert (outside.returncode, "no allocation" in outside.stderr) == (2, True)
