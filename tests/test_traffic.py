"""What saves copies, gathers and reductions must leave results alone."""

import json
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import CheckpointError

import block as block_benchmark
import fvtrain
from fvtrain import Blueprint, Random, hookimpl, train_step
from fvtrain.config.settings import RoleOptions
from fvtrain.roles.recompute import checkpoint_blocks
from fvtrain.training.threads import threads_for, using_threads
from fvtrain_plugins.api import Cache, Stream, sampler_of
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.model.rolling_cache import RollingCache
from helpers import MAIN, build, identical, relative_error, saved_weights
from processes import on_ranks
from shallow import shallow
from test_plugin_mistakes import SwappedTarget, with_plugins

JOINT = shallow(MAIN)
WINDOWS = [(2, None, 0), (2, 4, 0), (2, 5, 1), (3, 7, 2), (2, 7, 3), (1, 1, 0), (3, 4, 1)]


@pytest.mark.parametrize(("chunk", "window", "sink"), WINDOWS)
@torch.no_grad()
def test_the_rolling_cache_holds_the_frames_that_a_chunk_may_see(chunk, window, sink):
    def keys_of(frames):  # two tokens a frame, each filled with its frame's number
        key = torch.tensor([*frames], dtype=torch.float32).repeat_interleave(2).view(1, 1, -1, 1)
        return key.expand(1, 3, -1, 2), -key.expand(1, 3, -1, 2)

    cache = RollingCache(Causal(chunk, window, sink), frames=2 * chunk)  # so it has to grow
    cache.append([keys_of(range(chunk))])
    for start in range(chunk, 30, chunk):
        own = range(start, start + chunk)
        seen = [
            f for f in range(own.stop) if not window or f < sink or f >= own.stop - window + sink
        ]
        room = cache.room(0, 1)
        room.fill(keys_of([99] * chunk))  # a denoising step
        kept = room.fill(keys_of(own))  # the context pass
        assert sorted(room.keys[0, 0, ::2, 0].tolist()) == seen
        assert torch.equal(room.values, -room.keys) and room.keys.stride(2) == 3 * 2
        history = [f for key, _ in cache.history(0, 1) for f in key[0, 0, ::2, 0].tolist()]
        assert history == seen[:-chunk]
        cache.append([kept])


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("window", ["{}", "{window=5, sink=1}"])
def test_samples_and_gradients_are_those_of_the_immutable_cache(window, linked):
    sampler = sampler_of(build(JOINT, f"plugins.sampler={window}")).sampler
    weight = sampler.denoiser.at(1000).role.parameters["blocks.0.attn1.to_q.weight"]

    def sampled(sampler):
        text, state = Random("text").normal((2, 2, 16)), Stream()

        def stretch(name, **options):
            noise = lambda purpose: Random(name, purpose).normal((2, 12, 6, 4, 4))  # noqa: E731
            return torch.cat([*sampler.stream(text, noise, "FFP", state, **options)], dim=2)

        with torch.no_grad():
            first = stretch("first")
        second = stretch("second", history_gradient=linked)
        return state, first, second, torch.autograd.grad(second.square().sum(), weight)[0]

    state, *ours = sampled(sampler)
    _, *expected = sampled(replace(sampler, make_cache=Cache))
    assert {*map(type, state.caches.values())} == {Cache if linked else RollingCache}
    assert max(map(relative_error, ours, expected)) < 1e-5


def counted_run(output, *overrides):
    """Trains, and leaves how often this rank gathered and reduced in the last step."""
    recipe = with_plugins(JOINT, [SwappedTarget], "run.steps=1", "plugins.ema.start=0", *overrides)
    run = fvtrain.train(recipe, output)
    with profile() as recording:
        train_step(run)
    calls = Counter(event.name() for event in recording.profiler.kineto_results.events())
    counts = {name: calls[f"c10d::{name}"] for name in ("_allgather_base_", "allreduce_")}
    norms = [run.metrics[f"{role}_grad_norm"] for role in ("student", "critic", "predictor")]
    if run.is_main:
        Path(output, "counts.json").write_text(json.dumps(counts | {"norms": norms}))


def both_ways(setting, *overrides):
    for value in ("false", "true"):
        counted_run(value, *overrides, *(template.format(value) for template in setting))


def counts_both_ways():
    return [json.loads(Path(value, "counts.json").read_text()) for value in ("false", "true")]


@pytest.mark.slow
def test_weights_that_stay_gathered_change_nothing_but_the_gathers(on_two_ranks):
    kept = [f"roles.{role}.keep_gathered={{}}" for role in ("student", "predictor", "critic")]
    on_two_ranks(
        both_ways, kept, "run={micro_batch=1, critic_updates=2}", "roles.student.recompute_every=1"
    )
    each_call, once = counts_both_ways()
    assert identical(saved_weights("false"), saved_weights("true"))
    assert once["norms"] == each_call["norms"]
    assert 0 < 4 * once["_allgather_base_"] < each_call["_allgather_base_"]


@pytest.mark.slow
def test_replicas_reduce_once_an_update(on_two_ranks):
    settings = "run={micro_batch=1, critic_updates=1}", "checkpoint.enabled=false"
    on_two_ranks(both_ways, ["parallel.reduce_once={}"], *settings, "parallel.replicate=2")
    each_batch, once = counts_both_ways()
    assert once["norms"] == pytest.approx(each_batch["norms"], rel=1e-3)
    reads = 2  # of the metrics, one for each update
    assert once["allreduce_"] == 2 * reads < each_batch["allreduce_"]


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.later, self.unused = (nn.Linear(3, 3, bias=False) for _ in range(3))

    def forward(self, x, is_first):
        return (self.first if is_first else self.later)(x)


class EachBatchItsOwnWeights:
    """Each replica has two micro-batches of one sample, and the samples' inputs are 1 to 4."""

    @hookimpl
    def configure(self, run):
        self.role = run.declare_role("head", trainable=True)

    @hookimpl
    def setup(self, run):
        run.load_role(self.role, Blueprint(TwoPaths()))
        self.role.optimizer.register_step_pre_hook(self.record)

    @hookimpl
    def student_loss(self, batch):
        index = batch.indices.start % 4
        return {"head": self.role.module(torch.full((3,), index + 1.0), index % 2 == 0).sum()}

    def record(self, *_):
        found = {name: each.grad for name, each in self.role.parameters.items()}
        self.gradients = {n: g.full_tensor().unique() for n, g in found.items() if g is not None}


def check_gradients_of_different_weights(*layout):
    batches = "run={steps=1, global_batch=4, micro_batch=1}"
    settings = batches, "roles.head.clip=0", "parallel.replicate=2", "checkpoint.enabled=false"
    recipe = with_plugins(shallow("finetune"), [EachBatchItsOwnWeights], *settings, *layout)
    plugins = (each.instance for each in fvtrain.train(recipe, "out").plugins.values())
    (head,) = (each for each in plugins if isinstance(each, EachBatchItsOwnWeights))
    expected = {"first.weight": (1 + 3) / 4, "later.weight": (2 + 4) / 4}
    assert {name: each.item() for name, each in head.gradients.items()} == expected


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), [(2, []), (4, ["parallel.sequence=2"])])
def test_micro_batches_may_reach_different_weights(ranks, layout):
    on_ranks(ranks, check_gradients_of_different_weights, *layout)


def test_a_frozen_model_on_one_device_needs_no_fsdp_for_bf16():
    inputs = torch.randn(1, 12, 6, 4, 4), torch.full((1,), 937.5), torch.ones(1, 2, 16)
    bare, cast = (
        build(shallow("dmd"), f"precision={{compute='bfloat16', frozen='{frozen}'}}").roles[
            "teacher"
        ]
        for frozen in ("bfloat16", "float32")
    )
    assert not bare.sharded_units and cast.sharded_units
    with torch.no_grad():
        ours, expected = bare.module(*inputs), cast.module(*inputs)
    assert ours.dtype == torch.float32 and torch.equal(ours, expected)


@pytest.mark.slow
def test_the_counts_of_a_real_size_block():
    on_ranks(1, check_counts)  # in a process with no group, as it makes a fake one


def check_counts():
    found = block_benchmark.count([], depth=3)
    assert found["kernels"] <= 26 and 400 < found["megabytes"] <= 600
    assert found["gathers_per_rollout"] == 3 + 2  # the blocks, the time embedder and the rest
    plain = block_benchmark.count(["plugins.wan.operators=plain"], depth=3)
    assert plain["kernels"] > 26 and plain["megabytes"] > 600


def noisy_blocks(recompute):
    with Random("blocks").seeded():
        blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 8))
            for _ in range(2)
        )
    if recompute:
        checkpoint_blocks(blocks, RoleOptions(recompute_every=1), [])
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("autocast", [False, True])
def test_recomputation_has_the_same_dropout_types_and_derivatives(autocast):
    def outcomes(model):
        torch.manual_seed(0)
        x = torch.randn(4, 8, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            loss = model(x).float().square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        return [x.grad, *(p.grad for p in model.parameters()), torch.rand(1)]

    assert all(map(torch.equal, outcomes(noisy_blocks(True)), outcomes(noisy_blocks(False))))


def test_recomputation_keeps_nothing_and_notices_changes():
    model, x, inner = noisy_blocks(True), torch.randn(4, 8), []
    tanh = next(each for each in model.modules() if isinstance(each, nn.Tanh))
    tanh.register_forward_hook(lambda *call: inner.append(weakref.ref(call[2].untyped_storage())))
    loss = model(x).sum()
    assert inner[0]() is None
    loss.backward()
    assert len(inner) == 2 and inner[1]() is None
    loss = model(x).sum()
    x.add_(1)
    with pytest.raises(CheckpointError, match="changed in place"):
        loss.backward()
    loss = model(x).sum()
    model.eval()
    with pytest.raises(CheckpointError, match="other tensors"):
        loss.backward()


def test_threads_follow_the_size_of_the_work(monkeypatch):
    run = build(shallow("finetune"))
    with using_threads(8):
        assert threads_for(run) == 8  # as OMP_NUM_THREADS is set
        monkeypatch.delenv("OMP_NUM_THREADS")
        assert threads_for(run) == 1
        for width, expected in ((2500, 3), (10_000, 8)):
            run.roles["student"].module = nn.Linear(width, width, device="meta")
            assert threads_for(run) == expected
        assert threads_for(build(shallow("finetune"), "run.threads=5")) == 5


@pytest.mark.parametrize(
    "command", [["eval", "--samples", "48"], ["sample", "--prompt", "red", "--output", "videos"]]
)
def test_commands_that_sample_take_the_threads_that_are_set(cli, command):
    seen = set()
    note = lambda *_: seen.add(torch.get_num_threads())  # noqa: E731
    with nn.modules.module.register_module_forward_hook(note):
        cli(*command, "dmd", "--set", "run.threads=3")
    assert seen == {3}
