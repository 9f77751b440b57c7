"""Conditions, hidden states, data fields and streams, against stock diffusers and plain loops."""

import ast
import inspect
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from diffusers import WanTransformer3DModel

import fvtrain
import fvtrain_plugins
from fvtrain import Random, UsageError, train_step
from fvtrain_plugins import api
from fvtrain_plugins.api import Condition, Stream, sampler_of
from fvtrain_plugins.model import flow
from helpers import PLAIN_FORM, ROOT, build, flags, relative_error
from made_data import noise_clip, write_clip
from shallow import shallow
from test_monitor import monitored

SHAPE = (12, 6, 4, 4)


def normal(name, *shape):
    return Random(name).normal(shape)


@pytest.fixture(scope="module")
def nano():
    """The student's one expert, and the same weights in the stock class."""
    run = build("finetune")
    folder = Path(fvtrain_plugins.__file__).parent / "nano" / "weights" / "transformer"
    return sampler_of(run).student.at(500), WanTransformer3DModel.from_pretrained(folder)


def test_a_condition_is_cut_and_joined():
    numbers = torch.arange(4.0)
    text, vector = numbers.view(4, 1, 1), numbers.view(4, 1)
    mask = numbers.view(4, 1, 1, 1, 1) + torch.arange(6).view(6, 1, 1) / 10
    whole = Condition(text, {"vector": vector, "mask": mask}, given=mask[:, :, :3])
    joined = Condition.cat([whole.rows(slice(3, 4)), whole.rows(slice(1))])
    assert joined.text.flatten().tolist() == joined.extras["vector"].flatten().tolist() == [3, 0]
    chunk = joined.frames(2, 4)
    assert chunk.extras["mask"].flatten().tolist() == pytest.approx([3.2, 3.3, 0.2, 0.3])
    assert chunk.given.flatten().tolist() == pytest.approx([3.2, 0.2])
    assert chunk.extras["vector"].shape == (2, 1) and joined.frames(3, 6).given is None
    twin = joined.unconditional(torch.full((1, 1, 1), 9.0))
    assert twin.text.flatten().tolist() == [9, 9] and twin.given is joined.given
    with pytest.raises(ValueError, match="cannot share a batch"):
        Condition.cat([whole, Condition(text)])


def test_given_frames_are_seen_clean_and_come_out_as_they_are(nano):
    expert, stock = nano
    noisy, given, text = (
        normal("x", 2, *SHAPE),
        normal("given", 2, 12, 1, 4, 4),
        normal("t", 2, 2, 16),
    )
    timesteps = torch.tensor([700.0, 0.0])
    velocity = expert(noisy, timesteps, Condition(text, given=given))
    by_token = timesteps[:, None].repeat(1, 24)
    by_token[:, :4] = 0
    expected = stock(torch.cat([given, noisy[:, :, 1:]], dim=2), by_token, text).sample
    assert relative_error(velocity[:, :, 1:], expected[:, :, 1:]) < 1e-5
    assert relative_error(flow.to_x0(noisy, velocity, timesteps)[0, :, :1], given[0]) < 1e-6
    assert velocity.isfinite().all()


def test_hidden_states_and_their_gradient_are_the_stock_blocks(nano):
    expert, stock = nano
    latents, text = normal("x", 2, *SHAPE).requires_grad_(), normal("text", 2, 2, 16)
    timesteps, outputs, ran = torch.tensor([900.0, 300.0]), [], []
    hooks = [b.register_forward_hook(lambda *call: outputs.append(call[2])) for b in stock.blocks]
    hooks += [b.register_forward_hook(lambda *_: ran.append(1)) for b in expert.role.blocks]
    velocity = stock(latents, timesteps, text).sample
    hidden = expert.features(latents, timesteps, text, [4, 1])
    for hook in hooks:
        hook.remove()
    assert len(ran) == 5 and hidden[0].shape == (2, 6, 2, 2, 64)
    for ours, theirs in zip(hidden, (outputs[4], outputs[1]), strict=True):
        assert relative_error(ours.flatten(1, 3), theirs) < 1e-5
    ours, theirs = (torch.autograd.grad(h.square().sum(), latents) for h in (hidden[0], outputs[4]))
    assert relative_error(ours[0], theirs[0]) < 1e-4
    both = expert.with_features(latents, timesteps, text, [4])
    assert relative_error(both[0], velocity) < 1e-5 and torch.equal(both[1][0], hidden[0])
    with pytest.raises(UsageError, match=r"has 8 blocks.* layers \[8\]"):
        expert.features(latents, timesteps, text, [8])


def test_the_monitor_counts_a_pass_that_stops_early():
    run = build("finetune", PLAIN_FORM)
    inputs = normal("x", 2, *SHAPE), torch.ones(2), normal("text", 2, 2, 16)
    with torch.no_grad():
        metrics, counted = monitored(
            run, lambda: sampler_of(run).student.at(1).features(*inputs, [2])
        )
    assert metrics["perf/estimated_tflops_per_gpu"] == pytest.approx(counted, rel=0.01)


@pytest.fixture(scope="module")
def causal():
    overrides = ["plugins.sampler={window=4, sink=2, context_noise=50}"]
    return sampler_of(build(shallow("predictor_v4_joint"), *overrides)).sampler


def noise_of(first, last):
    return lambda purpose: normal(purpose, 2, 12, 12, 4, 4)[:, :, first:last]


@pytest.mark.parametrize("schedule", ["FPPP", "FF"])
@torch.no_grad()
def test_a_stream_that_is_carried_on_is_one_video(causal, schedule):
    given = normal("given", 2, 12, 3, 4, 4)
    condition, state = Condition(normal("text", 2, 2, 16), given=given), Stream()
    whole = causal.generate(condition, noise_of(0, 12), schedule)
    chunks = [*causal.stream(condition, noise_of(0, 2), schedule, state)]
    chunks += causal.stream(condition, noise_of(2, 12), schedule, state)
    assert len(chunks) == 6 and state.frames == 12 and torch.equal(whole[:, :, :3], given)
    assert relative_error(torch.cat(chunks, dim=2), whole) < 1e-6


@torch.no_grad()
def test_a_stream_goes_on_under_a_new_text(causal):
    sampler, old, new = (
        replace(causal, context_noise=0),
        normal("a", 2, 2, 16),
        normal("b", 2, 2, 16),
    )
    state = Stream()
    (first,) = sampler.stream(old, noise_of(0, 2), "F", state)
    (second,) = sampler.stream(new, noise_of(2, 4), "F", state)
    expert, cache = sampler.denoiser.at(1000), api.Cache(sampler.causal)
    with torch.enable_grad():  # in which the model caches no text
        expert(first, torch.zeros(2), old, cache=cache)
        cache.append(cache.take_features().layers)
        noise = noise_of(2, 4)("noise.0")
        expected = noise - expert(noise, torch.full((2,), 1000.0), new, cache=cache)
    assert relative_error(second, expected) < 1e-6


def test_each_stretch_of_a_stream_has_a_backward_of_its_own(causal):
    text, state = normal("text", 2, 2, 16), Stream()
    weight = causal.denoiser.at(1000).role.parameters["proj_out.weight"]
    for first in (0, 4):
        stretch = causal.stream(
            text, noise_of(first, first + 4), "FF", state, history_gradient=True
        )
        assert torch.autograd.grad(torch.cat([*stretch]).square().sum(), weight)[0].any()
    assert not any(
        key.requires_grad for key, _ in state.caches[causal.denoiser.at(1000)].history(0, 2)[:1]
    )


def test_the_predictor_learns_only_frames_that_are_not_given(monkeypatch):
    run = build(shallow("predictor_v4_stage1"))
    (batch,) = run.batches(1)[-1]
    condition = Condition(batch.data["text"], given=normal("given", 4, 12, 3, 4, 4))
    module = "fvtrain_plugins.methods.predictor_v4.plugin"
    monkeypatch.setattr(f"{module}.condition_of", lambda batch: condition)
    seen = []
    run.roles["predictor"].module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    assert torch.equal(batch.sample[:, :, :3], condition.given)
    assert len(batch.scratch["regression"].errors) == 6  # three steps of two chunks, out of three
    latents, timesteps = seen[3][:2]
    assert torch.equal(latents[:, :, 0], condition.given[:, :, 2])
    assert not timesteps[:, 0].any() and timesteps[:, 1].all()


def test_the_data_may_give_a_batch_its_own_shape():
    run = build(shallow("dmd"))
    run.step = 1
    (batch,) = run.batches(1)[-1]
    batch.data = batch.data | {"shape": (12, 2, 4, 8)}
    assert batch.sample.shape == (4, 12, 2, 4, 8)


@pytest.mark.slow
def test_preprocess_parquet_and_plan_follow_a_familys_own_fields(cli, pipeline):
    for number in range(4):
        write_clip(f"clips/{number}.mp4", noise_clip(number))
        Path(f"clips/{number}.txt").write_text("abcd"[number])
    Path("first.toml").write_text(
        f"""
run = {{ steps = 1, global_batch = 4 }}
[plugins]
parquet.path = "./data"
sampler = {{}}
flow_matching = {{}}
[plugins.wan]
plugin_file = "{ROOT}/tests/conditioned_family.py:FirstPixel"
model = "{pipeline}"
frames = 5
height = 16
width = 16
"""
    )
    assert "TFLOP" in cli("plan", "first.toml", "--gpus", "1").out
    cli("preprocess", "clips", "--recipe", "first.toml", "--output", "data")
    assert pq.read_table(next(Path("data").rglob("*.parquet")))["corner_shape"][0].as_py() == [3]
    run = fvtrain.Run(fvtrain.load_recipe("first.toml"))
    run.call("setup")
    data = run.batches(1)[-1][0].data
    for prompt, corner in zip(data["prompts"], data["corner"], strict=True):
        pixel = noise_clip("abcd".index(prompt))[0, 0, 0]
        assert corner.tolist() == pytest.approx(pixel / 127.5 - 1, abs=1e-6)
    train_step(run)
    assert torch.equal(run.get(api.FAMILY).seen, data["corner"])

    prompts = ["plugins.parquet.enabled=false", "plugins.prompts.path=clips/0.txt"]
    assert "needs 'corner'" in cli("check", "first.toml", *flags(prompts), status=2).err
    said = cli("sample", "first.toml", "--prompt", "a", "--output", "videos", status=2).err
    assert "has only prompts" in said and "corner" in said


def public_annotations(value):
    """Those of a function, or of a class's fields and public methods, as source text."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(value)))):
        if isinstance(node, ast.ClassDef):
            fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
            yield from (ast.unparse(field.annotation) for field in fields)
        elif isinstance(node, ast.AnnAssign) and re.match(r"self\.[a-z]", ast.unparse(node.target)):
            yield ast.unparse(node.annotation)
        elif isinstance(node, ast.FunctionDef) and (
            node.name[0] != "_" or node.name in ("__init__", "__call__")
        ):
            yield ast.unparse(node.args) + ast.unparse(node.returns)


def test_any_stands_only_for_the_values_of_a_free_form_table():
    public = [getattr(package, name) for package in (api, fvtrain) for name in package.__all__]
    public += [value.spec for value in public if isinstance(value, fvtrain.Hook)]
    public += [fvtrain.hooks, flow]
    found = [
        f"{value.__name__}: {text}"
        for value in public
        if (inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value))
        for text in public_annotations(value)
        if "Any" in text.replace("[str, Any]", "").replace("AnyRun", "")
    ]
    assert found == []


def test_no_source_asks_for_a_plugin_by_its_name():
    """Services, protocols and hooks say what a model can do."""
    for path in (ROOT / "plugins").rglob("fvtrain_*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Compare):
                name, table = node.left, node.comparators[0]
            elif isinstance(node, ast.Subscript):
                name, table = node.slice, node.value
            else:
                continue
            is_table = ast.unparse(table).endswith(("plugins", "services"))
            assert not (is_table and isinstance(name, ast.Constant)), (path, node.lineno)
