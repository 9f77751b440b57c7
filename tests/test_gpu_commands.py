"""Every command that loads a model, on the second simulated GPU and with no Hub."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from fvtrain_plugins.api import family_of
from fvtrain_plugins.planning import memory as allowances
from fvtrain_plugins.planning import plan
from helpers import build, flags, quick, read_log, relative_error
from made_data import noise_clip, read_rows, write_clip
from shallow import one_block
from simulated import (
    FORK,
    on_any_gpu,
    on_both_gpus,
    on_simulated_gpu,
    run_command,
    take_the_last_gpu,
)
from test_gpu_training import stock


@on_simulated_gpu
def test_the_text_encoder_needs_no_hub_and_no_plan_for_each_length(gpu_pipeline):
    from simulated_gpu.attention import calls

    prompts = ["a cat", "a dog that runs"]
    on_cpu, on_gpu, beside = (
        family_of(build("dmd", *stock(gpu_pipeline), "plugins.dmd.guidance=1", place)).codec
        for place in ("run.device=cpu", "run.device=cuda", "plugins.wan.text_encoder=cpu")
    )
    calls.clear()
    text = on_gpu.encode_text(prompts)
    assert text.is_cuda and not calls
    assert relative_error(text.cpu(), on_cpu.encode_text(prompts)) < 2e-2
    assert relative_error(beside.encode_text(prompts), text) < 2e-2


@pytest.mark.parametrize("command", ["sample", "teacher-videos"])
@on_simulated_gpu
def test_ranks_that_never_connect_launch_on_their_own_gpu(command):
    Path("prompts.txt").write_text("a red disc moving left\na blue ring moving up\n")
    own = ["--vbench"] if command == "sample" else ["--steps", 2]
    arguments = [command, one_block("dmd"), "--prompts", "prompts.txt", *own, "--output", "out"]

    def job():
        run_command(*arguments)
        assert torch.cuda.current_device() == int(os.environ["RANK"])

    on_both_gpus(job)
    assert len(list(Path("out").glob("*.mp4"))) == 10 or len(read_rows("out")) == 2


@on_any_gpu
def test_from_clips_to_an_export(gpu_pipeline, features):
    take_the_last_gpu()
    for number, animal in enumerate(["cat", "dog", "bird", "fish"]):
        write_clip(f"clips/{number}.mp4", noise_clip(number, 5, 32, 32))
        Path(f"clips/{number}.txt").write_text(f"a {animal}")
    data = ["plugins.nano_videos.enabled=false", "plugins.parquet.path=data", "plugins.lora={}"]
    small = ["run.steps=2", "run.global_batch=2", "plugins.sampler.steps=2"]
    recipe = flags(quick(*stock(gpu_pipeline), *data, *small))
    run_command("preprocess", "clips", "--recipe", "finetune", *recipe, "--output", "data")
    run_command("finetune", *recipe, "--output", "run", "--stop-after", 1)
    run_command("resume", "run")
    assert [entry["student_step"] for entry in read_log("run")] == [1, 2]
    run_command("export", "run", "--output", "export")
    run_command("sample", "export", "--prompt", "a cat", "--output", "videos")
    assert Path("videos/00000.mp4").stat().st_size
    run_command("eval", "run", "--clips", "clips", "--samples", 8, *flags(features))
    assert json.loads(Path("run/eval/eval_000.json").read_text())["scores"]["FF"]


@on_any_gpu
def test_a_causal_model_streams_and_is_judged():
    take_the_last_gpu()
    switch = ["--switch", 1, "a blue ring moving up", "--frames", 14]
    recipe = one_block("predictor_v4_joint")
    run_command("sample", recipe, "--prompt", "a red disc moving left", *switch, "--output", "long")
    assert Path("long/00000.mp4").stat().st_size
    assert "FPPP" in run_command("eval", recipe, "--samples", 48, "--schedule", "FPPP")


def plan_in_a_fork():
    """Made now, as no process that has computed a gradient on a GPU may fork."""
    pool = ProcessPoolExecutor(1, FORK)
    pool.submit(int).result()
    plan.workers = lambda: nullcontext(pool)
    return pool


def findings_of(*arguments, status=0):
    report = json.loads(run_command("doctor", *arguments, "--json", status=status).splitlines()[-1])
    return {finding["name"]: finding for finding in report["findings"]}


@on_simulated_gpu
def test_doctor_measures_what_plan_gave_and_mends_a_job_that_runs_out_of_memory():
    from simulated_gpu.runtime import set_capacity

    recipe = [one_block("finetune"), "--set", "run.global_batch=64"]
    with plan_in_a_fork():
        found = findings_of(*recipe)
        memory = found["memory"]["figures"]
        assert memory["peak_gib"] == pytest.approx(memory["planned_peak_gib"], rel=0.02), memory
        # The resumed run does not have the first one's models beside it.
        assert memory["reserved_gib"] == pytest.approx(memory["peak_gib"], rel=0.01)
        assert "--mfu" in found["step time"]["advice"]

        allowances.RESERVE_GIB = 0  # or no job would fit so small a GPU
        set_capacity(int(0.7 * memory["peak_gib"] * 2**30))
        failed = findings_of(*recipe, status=1)
        assert list(failed)[-1] == "training" and "out of memory" in failed["training"]["problem"]
        remedy = failed["training"]["advice"].removeprefix("make room with ").split()
        run_command(*recipe, *remedy, "--set", "run.steps=1", "--output", "fits")
