"""Weights and activations that wait in host memory change no bit of a run."""

import gc
from itertools import pairwise
from operator import truediv
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from fvtrain import Run, UsageError, load_recipe, train_step
from fvtrain.roles import streaming
from fvtrain.tensors import transfers
from fvtrain_plugins.performance.devices import Device
from fvtrain_plugins.planning.plan import Planner
from fvtrain_plugins.sampling.source import open_source
from helpers import (
    MAIN,
    PLAIN_FORM,
    assert_same_run,
    build,
    malloc_bytes,
    quick,
    relative_error,
    train,
)
from made_data import video_rows, write_rows
from shallow import one_block, shallow
from simulated import on_any_gpu, on_simulated_gpu
from test_gpu_commands import plan_in_a_fork
from tiny_pipeline import save_pipeline

SHORT = ["run={steps=2, global_batch=2, micro_batch=1, deterministic=true}"]
FP8 = "precision.frozen=float8"
TWO_ADAPTERS = ["plugins.lora={roles=['student', 'critic'], rank=2}", "run.critic_updates=1"]
# Each job's recipe and overrides, the roles that can stream, and those that learn.
JOBS = {
    "shared base": ("dmd_lora", ["run.critic_updates=1"], ["student"], ["student"]),
    "fp8 experts": ("moe_finetune", ["plugins.lora.rank=2", FP8], ["student"], ["student"]),
    "main job": (
        MAIN,
        [*TWO_ADAPTERS, "plugins.ema.start=0"],
        ["student", "critic", "teacher"],
        ["student", "critic", "predictor"],
    ),
    "gradient through the teacher": (
        "dmd_gan",
        ["run.critic_updates=1"],
        ["teacher"],
        ["student", "critic", "teacher"],
    ),
}


def resident_and_streamed(job, *more):
    recipe, overrides, frozen, learning = JOBS[job]
    common = [*SHORT, *overrides, *more, *(f"roles.{x}.recompute_every=1" for x in learning)]
    savings = [f"roles.{role}.stream=true" for role in frozen]
    savings += [f"roles.{role}.offload_activations=true" for role in learning]
    return shallow(recipe), common, common + savings


def assert_exact_and_resumable(job, *more):
    recipe, resident, streamed = resident_and_streamed(job, *more)
    train(recipe, "resident", *resident)
    train(recipe, "streamed", *streamed, stop_after=1)
    run = train(recipe, "streamed", *streamed, resume=True)
    assert_same_run("resident", "streamed")
    weights = [weight for role in run.roles.values() for weight in role.streamed]
    assert weights and all(weight.device.type == "cpu" for weight in weights)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_streamed_run_is_the_resident_one_through_a_resume(job):
    assert_exact_and_resumable(job)


@pytest.mark.parametrize("job", ["fp8 experts", "main job"])
@on_any_gpu
def test_and_so_it_is_on_a_gpu(job):
    assert_exact_and_resumable(job, PLAIN_FORM if job == "main job" else "run.seed=0")


@pytest.mark.slow
def test_and_on_two_ranks(on_two_ranks):
    recipe, resident, streamed = resident_and_streamed("shared base", FP8)
    on_two_ranks(train, recipe, "resident", *resident)
    on_two_ranks(train, recipe, "streamed", *streamed)
    assert_same_run("resident", "streamed")


@pytest.mark.slow
def test_a_resume_may_take_up_the_savings_and_sampling_keeps_streaming():
    recipe, resident, streamed = resident_and_streamed("fp8 experts")
    train(recipe, "resident", *resident)
    train(recipe, "changed", *resident, stop_after=1)
    train(recipe, "changed", *streamed, resume=True)
    assert_same_run("resident", "changed")
    for overrides, is_streamed in (([], True), (["roles.student.stream=false"], False)):
        run = open_source("changed", overrides=overrides)
        run.call("setup")
        assert [bool(role.streamed) for role in run.roles.values()] == [is_streamed] * 2


class LateStream:
    """The worst that a real stream may do: it copies only once something waits for it."""

    def __init__(self):
        self.queued = []

    def wait_stream(self, stream):
        pass

    def record_event(self):
        return len(self.queued)

    def run_until(self, event):
        for number, copy in enumerate(self.queued[:event]):
            if copy:
                self.queued[number] = None
                with torch.no_grad():
                    torch.Tensor.copy_(*copy)


@pytest.mark.slow
def test_nothing_is_read_before_its_copy_has_been_waited_for(monkeypatch):
    recipe, resident, streamed = resident_and_streamed("shared base")
    train(recipe, "resident", *resident)
    streams = {True: LateStream(), False: LateStream()}

    class Backend:
        """Its events name their stream. A target holds NaN until its copy has run."""

        current_stream = wait_stream = staticmethod(lambda _: Backend)
        wait_event = staticmethod(lambda event: event[0].run_until(event[1]))

        @staticmethod
        def stream(stream):
            def queue(target, source, non_blocking):
                target.fill_(torch.nan)
                stream.queued.append((target.data, source))

            return patch.object(torch.Tensor, "copy_", queue)

    for stream in streams.values():
        stream.record_event = lambda stream=stream: (stream, len(stream.queued))
    start = transfers.Transfer.__init__

    def start_late(*arguments):
        with patch.object(torch, "get_device_module", lambda device: Backend):
            start(*arguments)

    monkeypatch.setattr(transfers, "_copy_stream", lambda device, is_upload: streams[is_upload])
    monkeypatch.setattr(transfers.Transfer, "__init__", start_late)
    train(recipe, "late", *streamed)
    assert_same_run("resident", "late")
    assert streams[True].queued


def test_each_block_is_sent_while_the_one_before_it_runs(monkeypatch):
    run = build("finetune", "plugins.lora.rank=2", "roles.student.stream=true")
    student, events = run.roles["student"], []
    upload = streaming.BlockStream._upload

    def noting(stream, index):
        if sent := upload(stream, index):
            events.append(f"send {index}")
        return sent

    monkeypatch.setattr(streaming.BlockStream, "_upload", noting)
    for index, block in enumerate(student.blocks):
        forward = block._checkpoint_wrapped_module._feed_forward
        block._checkpoint_wrapped_module._feed_forward = lambda *x, index=index, forward=forward: (
            events.append(f"run {index}") or forward(*x)
        )
    train_step(run)

    def pass_through(order):
        steps = [[f"send {after}", f"run {now}"] for now, after in pairwise(order)]
        return [
            f"send {order[0]}",
            *(event for step in steps for event in step),
            f"run {order[-1]}",
        ]

    assert events == pass_through(range(8)) + pass_through(range(7, -1, -1))


def test_the_ffn_in_pieces_gives_the_same_gradient_in_less_memory():
    gradients, peaks = [], []
    for tokens in ([], ["plugins.wan.ffn_tokens=7"]):
        run = build(one_block("finetune"), *tokens)
        role, sizes = run.roles["student"], set()
        widen = role.blocks[0].ffn.net[2]
        widen.register_forward_pre_hook(lambda _, inputs, seen=sizes: seen.add(inputs[0].shape[1]))
        with patch.object(role, "update"):
            train_step(run)
        gradients.append(torch.cat([part.flatten() for part in role.local_gradients()]))
        peaks.append(max(sizes))
    assert relative_error(*gradients) < 1e-5
    assert peaks[1] == 7 < peaks[0]


def test_what_cannot_be_streamed_is_refused():
    with pytest.raises(UsageError, match="is for frozen blocks, and 'student' has none"):
        build(one_block("finetune"), "roles.student.stream=true")
    with pytest.raises(UsageError, match="compile cannot go with stream"):
        build(one_block("dmd"), "roles.teacher={stream=true, compile=true}")


def host_bytes():
    """The simulated GPU's memory comes from malloc too."""
    return malloc_bytes() - torch.cuda.memory_allocated()


@on_simulated_gpu
def test_plan_gives_the_memory_of_the_host_and_of_the_device():
    """Weights are about three quarters of the host's, and activations the rest."""
    shape = {"num_layers": 7, "attention_head_dim": 256, "ffn_dim": 512}
    model = save_pipeline(Path("model").resolve(), transformer=shape)
    write_rows("data/a.parquet", video_rows([0], (4, 4, 32, 32)))
    settings = [
        *("plugins.nano.enabled=false", "plugins.nano_videos.enabled=false", PLAIN_FORM),
        f"plugins.wan={{model='{model}', frames=13, height=256, width=256, ffn_tokens=256}}",
        *("plugins.parquet.path=data", "plugins.lora.rank=2", "precision.compute=float32"),
        "roles.student={stream=true, offload_activations=true}",
        *("run.global_batch=1", "checkpoint.enabled=false"),
    ]
    recipe = load_recipe("finetune", quick(*settings))
    with plan_in_a_fork():
        plan = Planner(recipe, 1, Device(1, 1000)).report()
    first = Run(recipe)  # for the libraries' own caches, which plan has an allowance for
    first.call("setup")
    train_step(first)
    del first
    run, on_host = Run(recipe), []
    gc.collect()
    before = host_bytes()
    run.call("setup")
    run.roles["student"].module.register_forward_hook(lambda *_: on_host.append(host_bytes()))
    train_step(run)
    torch.cuda.reset_peak_memory_stats()
    train_step(run)
    measured = max(on_host) - before, torch.cuda.max_memory_allocated()
    planned = plan["host_peak_gib"] * 2**30, plan["peak_gib"] * 2**30
    print("planned over measured, on host and device:", *map(truediv, planned, measured))
    assert planned == pytest.approx(measured, rel=0.1), (planned, measured)
