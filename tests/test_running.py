"""Terminals that close, disks that fill, values that are absurd, and GPUs that cannot be used."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fvtrain import hookimpl
from fvtrain.cli import main
from fvtrain.parallel import devices
from fvtrain.testing import train_on_nano
from fvtrain.training import console
from fvtrain_plugins.evaluation import scores as scoring
from fvtrain_plugins.sampling.source import open_source
from helpers import (
    assert_same_run,
    build,
    flags,
    identical,
    plugin,
    quick,
    read_log,
    saved_weights,
    train,
)
from measuring import peak_bytes
from processes import command, finish, on_ranks, start
from released.commands import TINY
from sample_plugins import LINE

pytestmark = pytest.mark.slow
FVTRAIN = [sys.executable, "-m", "fvtrain"]
FINETUNE = ["finetune", *flags(quick(*TINY)), "--output", "out"]
VALIDATION = "plugins.validation={enabled=true, prompts=['a red disc moving left'], every=2}"


def test_a_signal_in_start_up_and_a_closed_pipe_end_in_a_clean_stop():
    """The pipe closes as `| head` closes it, and the signal comes while torch is imported."""
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    job = subprocess.Popen([*FVTRAIN, LINE, *flags(quick()), "--output", "out"], **piped)
    job.stdout.close()
    while "libtorch" not in Path(f"/proc/{job.pid}/maps").read_text():
        time.sleep(0.01)
    while job.poll() is None:  # again and again, until the process has gone
        job.send_signal(signal.SIGUSR1)
        time.sleep(0.005)
    assert job.returncode == 0
    assert Path("out/latest").readlink().name == "checkpoint_step_00001"
    train(LINE, "out", resume=True)
    train(LINE, "whole")
    assert_same_run("whole", "out")


def test_the_command_holds_signals_and_tames_threads_before_any_slow_import():
    script = (
        "import os, sys, fvtrain.cli\n"
        "assert not {'pydantic', 'torch'} & sys.modules.keys()\n"
        "fvtrain.cli.main(['absent'])\n"
        "assert 'torch' not in sys.modules and os.environ['GOMP_SPINCOUNT'] == '1000'\n"
        "try: fvtrain.cli.main(['dmd', '--from', 'run', '--help'])\n"
        "except SystemExit as stop: sys.exit(stop.code or 'torch' in sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def _under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    fault = (plugin("fault", "Fault"), "plugins.fault.what=SIGHUP")
    assert train("finetune", "out", *TINY, *fault).step == 4


def test_under_nohup_a_hangup_does_not_stop_it():
    on_ranks(1, _under_nohup)


@pytest.mark.parametrize("line", [b"\n", b'{"student_step": 1, "flo\x00\xff\n', b"[1]\n", b"{}\n"])
def test_a_spoilt_line_of_the_log_is_named_and_passed_over(cli, line):
    cli(*FINETUNE, "--stop-after", 2)
    log = Path("out/train_log.jsonl")
    first, second = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(first + line + second.rstrip())
    assert "train_log.jsonl, line 2 is" in cli("resume", "out").err
    assert "train_log.jsonl, line 2 is" in cli("report", "out").err
    lines = log.read_bytes().splitlines(keepends=True)
    assert lines.pop(1) == line
    assert [json.loads(each)["student_step"] for each in lines] == [1, 2, 3, 4]


@pytest.fixture
def full(monkeypatch):
    """Makes the files that match a pattern lie on a device with no room."""
    patterns, opened = [], Path.open

    def open_(path, mode="r", *arguments, **options):
        name = Path(path.name.removeprefix(".").removesuffix(".part"))  # of a draft's file
        if mode[0] != "r" and any(name.match(pattern) for pattern in patterns):
            path = Path("/dev/full")
        return opened(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_)
    return patterns


def test_a_lost_video_or_profile_never_ends_a_run(cli, full):
    train("finetune", "whole", *TINY)
    full += ["*.mp4", "videos.json", "regions_*"]
    printed = cli(*FINETUNE, *flags([VALIDATION, "plugins.profiler.trace=false"])).err
    assert printed.count("are lost") == 3 + 1 and "No space left" in printed
    assert identical(saved_weights("whole"), saved_weights("out"))
    cli("report", "out")


def test_the_log_catches_up_when_there_is_room_again(full, capsys):
    class Tidying:
        @hookimpl
        def before_step(self, run):
            full[:] = ["train_log.jsonl"] * (run.step in (2, 3))

    train_on_nano(Tidying, "out", recipe="finetune", overrides=TINY)
    assert capsys.readouterr().err.count("kept in memory") == 1
    assert [entry["student_step"] for entry in read_log("out")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("pattern", "arguments"),
    [
        ("train_config.json", FINETUNE),
        ("*.mp4", ["sample", "dmd", "--prompt", "a", "--output", "out"]),
        ("*.safetensors", ["export", "dmd", "--output", "out"]),
        ("model.pt", ["export", "self_forcing_dmd", "--output", "out"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_full_disk_gets_a_message(cli, full, pattern, arguments):
    full.append(pattern)
    printed = cli(*arguments, status=1).err
    assert "could not write" in printed and os.strerror(errno.ENOSPC) in printed
    assert [path for path in Path().rglob("*") if path.is_file()] == []


def test_a_path_with_a_colon_is_no_url(cli):
    cli("sample", "dmd", "--prompt", "a red ring moving up", "--output", "2026-12-25T10:00")
    assert Path("2026-12-25T10:00/00000.mp4").read_bytes()[4:8] == b"ftyp"


TOO_LARGE = [
    *("plugins.wan.frames=100001", "plugins.wan.height=1000000000"),
    "plugins.wan={frames=9001, height=8192, width=8192}",
    *(f"run.{key}=1000000000" for key in ("global_batch", "micro_batch", "critic_updates")),
    "run={global_batch=65536, critic_updates=1000}",
    *("run.steps=1000000000000000000", f"roles.student.warmup={10**400}"),
    *("roles.student.lr=1e300", "roles.student.groups.default.weight_decay=1e300"),
    *(f"{table}.timeout=1e300" for table in ("parallel", "plugins.watchdog", "plugins.swanlab")),
    *("plugins.lora.rank=1000000000", "plugins.vsa.tile=[1000, 1000, 1000]"),
    *("plugins.sampler.shift=1e300", "plugins.dmd.shift=1e-300"),
    "plugins.before_after.samples=1000000000",
    "plugins.before_after.teacher_steps=1000000000",
    "plugins.prompts.path=huge.txt",
]


def _refuse_within_little_memory():
    resource.setrlimit(resource.RLIMIT_AS, (8_000_000 * 1024,) * 2)
    for override in TOO_LARGE:
        print(override[:60], file=sys.stderr)
        assert main(["dmd", "--set", override, "--output", "out"]) == 2
    for flag in ("dmd --nproc", "eval dmd --samples", "plan dmd --gpus", "check dmd --ranks"):
        with pytest.raises(SystemExit, match="2"):
            main([*flag.split(), "1000000000"])


def test_values_past_the_limits_are_refused_with_the_limit():
    with Path("huge.txt").open("wb") as file:
        file.truncate(2 * 10**9)
    on_ranks(1, _refuse_within_little_memory)
    errors = [line for line in Path("rank_0.err").read_text().splitlines() if "error:" in line]
    limits = ("at most", "or equal to", "too large")
    assert len(errors) == len(TOO_LARGE) + 4
    assert [error for error in errors if not any(words in error for words in limits)] == []
    assert not Path("out").exists()


def test_validation_takes_no_more_memory_for_more_prompts(pipeline):
    def peak(count):
        prompts = json.dumps([f"a cat {'and a dog ' * 20}" for _ in range(count)])
        run = build(
            *("dmd", "plugins.nano.enabled=false", f"plugins.wan={{model='{pipeline}', frames=1}}"),
            f"plugins.validation={{enabled=true, prompts={prompts}, seeds=[0], steps=[1]}}",
        )
        run.directory, validation = Path.cwd(), run.services["validation"]
        return peak_bytes(lambda: (validation.setup(run), validation.on_start(run)), run.device)

    assert peak(20) < 1.05 * peak(2)


def test_eval_takes_no_more_memory_for_more_samples_and_fewer_large_videos_at_once(monkeypatch):
    run = open_source("dmd", overrides=TINY)
    run.call("setup")
    expected = scoring.evaluate(run, ["F"], 96)["F"] | {"seconds": 0}
    monkeypatch.setattr(scoring, "EVAL_PIXELS", 24 * 6 * 16 * 16)
    sizes, decode = [], run.services["codec"].decode
    run.services["codec"].decode = lambda latents: sizes.append(len(latents)) or decode(latents)
    few, many = (
        peak_bytes(lambda n=n: scoring.evaluate(run, ["F"], n), run.device) for n in (48, 480)
    )
    assert many < 1.05 * few and set(sizes) == {24}
    assert scoring.evaluate(run, ["F"], 96)["F"] | {"seconds": 0} == pytest.approx(expected)


@pytest.mark.parametrize(
    "sign", ["SLURM_GPUS_ON_NODE=2", "SLURM_JOB_GPUS=0", "CUDA_VISIBLE_DEVICES=0", "device"]
)
def test_gpus_that_cannot_be_used_are_not_left_idle(cli, monkeypatch, sign):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "DEVICE_FILES", Path.cwd())
    if sign == "device":
        Path("nvidia0").touch()
        cli(*FINETUNE[:-1], "hidden", "--stop-after", 1)  # the tests hide GPUs on purpose
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv(*sign.split("="))
    for arguments in (
        FINETUNE,
        ["eval", "dmd"],
        ["sample", "dmd", "--prompt", "a", "--output", "out"],
    ):
        assert "cannot use a GPU" in cli(*arguments, status=2).err
    assert not Path("out").exists()
    cli("check", "dmd")
    cli(*FINETUNE, *flags(["run.device=cpu", "run.steps=1", "checkpoint.enabled=false"]))
    cli("sample", "dmd", "--prompt", "a", "--output", "videos", "--set", "run.device=cpu")


def _check_groups():
    run = build("finetune", *TINY, "parallel={replicate=2, timeout=77}")
    for group in (*run.ranks.mesh.get_all_groups(), run.ranks.saving_group):
        assert group._get_backend(run.device).options._timeout == timedelta(seconds=77)
    assert main(FINETUNE) == 0
    assert not dist.is_initialized()


def test_every_group_has_the_recipes_timeout_and_the_job_is_left_in_order():
    on_ranks(2, _check_groups)


def test_ranks_that_cannot_connect_are_told_what_to_set():
    codes, errors = finish(start(2, _command_with_no_interface))
    assert codes == [1, 1]
    assert all("GLOO_SOCKET_IFNAME" in error and "Traceback" not in error for error in errors)


def _command_with_no_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    command(*FINETUNE)


def test_a_slow_first_step_is_left_out_of_the_time_that_remains(capsys):
    run = build("finetune", "run.steps=12")
    with console.progress(run) as show:
        for seconds in (60.0, 3.0):
            run.step += 1
            run.metrics["step_time_s"] = seconds
            show(True)
    assert capsys.readouterr().out.endswith("3.00 s/step  0:00:30 left\n")
