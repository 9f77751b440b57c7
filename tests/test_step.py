"""The kernel's step, against plain PyTorch and closed forms."""

import gc
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from fvtrain import Batch, Checkpoint, Random, RunError, UsageError, train_step
from fvtrain.config.settings import RoleOptions
from fvtrain.roles.role import schedule_factor
from helpers import (
    MAIN,
    build,
    flags,
    identical,
    plugin,
    quick,
    read_log,
    saved_weights,
    snapshot,
    train,
)
from shallow import one_block

FINETUNE = one_block("finetune")


@pytest.fixture
def line():
    Path("line.toml").write_text("[plugins.jsonl]\n[roles.student]\nlr = 0.1")
    return "line.toml", plugin("line", "Line")


@pytest.mark.parametrize("micro_batch", [4, 1])
def test_updates_equal_a_plain_loop(line, micro_batch):
    options = [
        "clip=2.0",
        "warmup=2",
        "schedule=cosine",
        "groups.bias={match=['bias'], lr=0.5, weight_decay=0}",
    ]
    run = build(
        *line,
        "run.steps=5",
        f"run.micro_batch={micro_batch}",
        *(f"roles.student.{o}" for o in options),
    )
    model = torch.nn.Linear(3, 2)
    model.load_state_dict(run.roles["student"].module.state_dict())
    optimizer = torch.optim.AdamW(
        [{"params": model.weight}, {"params": model.bias, "weight_decay": 0}]
    )
    for step, factor in enumerate([0.5, 1, 1, 0.75, 0.25], 1):
        x = torch.cat([batch.normal("x", (3,)) for batch in run.batches(step)[0]])
        loss = (model(x) - 5 * x[:, :2]).square().mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = (
            0.1 * factor,
            0.5 * factor,
        )
        optimizer.step()
        optimizer.zero_grad()
        train_step(run)
        assert norm > 2
        assert run.metrics["fit"] == pytest.approx(loss.item())
        assert run.metrics["student_grad_norm"] == pytest.approx(norm.item())
        assert run.metrics["lr_student_bias"] == pytest.approx(0.5 * factor)
    torch.testing.assert_close(run.roles["student"].module.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("schedule", "oracle", "extra"),
    [
        ("linear", "get_linear_schedule_with_warmup", {}),
        ("cosine", "get_cosine_schedule_with_warmup", {}),
        (
            "cosine_restarts",
            "get_cosine_with_hard_restarts_schedule_with_warmup",
            {"num_cycles": 2},
        ),
        ("polynomial", "get_polynomial_decay_schedule_with_warmup", {"power": 2, "lr_end": 0}),
    ],
)
def test_schedules_equal_diffusers_above_their_floor(schedule, oracle, extra):
    from diffusers import optimization

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (curve,) = getattr(optimization, oracle)(optimizer, 4, 24, **extra).lr_lambdas
    options = RoleOptions(schedule=schedule, warmup=4, floor=0.1)
    expected = [0.25, 0.5, 0.75, 1.0] + [0.1 + 0.9 * curve(n) for n in range(4, 25)]
    assert [schedule_factor(options, n, 24) for n in range(25)] == pytest.approx(expected)


@pytest.mark.parametrize(("value", "logged"), [(7.0, "3.0"), (float("inf"), "nan")])
def test_a_filler_batch_adds_nothing_unless_it_is_not_finite(line, monkeypatch, value, logged):
    run = build(*line)
    batches = [Batch(run, 1, 0, range(1), 1, is_filler) for is_filler in (False, True)]
    batches[0].metrics["probe"], batches[1].metrics["probe"] = 3.0, torch.tensor(value)
    monkeypatch.setattr(run, "batches", lambda step: [batches])
    train_step(run)
    assert str(run.metrics["probe"]) == logged


def test_a_group_that_matches_nothing_is_refused(line):
    with pytest.raises(UsageError, match=r"roles\.student\.groups\.head.* holds no parameter"):
        build(*line, "roles.student.groups.head={match=['head.*']}")


@pytest.mark.parametrize("start", [0, 2])
def test_ema_equals_its_closed_form(line, start):
    run = build(*line, "plugins.ema.decay=0.5", f"plugins.ema.start={start}")
    role = run.roles["student"]
    history = [role.parameters["weight"].detach().clone()]
    for _ in range(5):
        train_step(run)
        history.append(role.parameters["weight"].detach().clone())
    expected = 0.5 ** (5 - start) * history[start]
    expected += sum(0.5 * 0.5 ** (5 - step) * history[step] for step in range(start + 1, 6))
    torch.testing.assert_close(run.services["ema"].averages[role]["weight"], expected)


def test_no_ema_is_saved_before_its_start(line):
    train(line[0], "out", line[1], "plugins.ema.start=2", "checkpoint.every=1")
    saved = [Checkpoint(path) for path in Checkpoint.all_in(Path("out"))]
    assert [each.holds("student_ema.safetensors") for each in saved] == [False, True, True]


@given(st.integers(1, 300), st.integers(0, 5))
def test_an_epoch_visits_everything_once(size, epoch):
    order = [Random(1).shuffled(epoch * size + index, size) for index in range(size)]
    assert sorted(order) == list(range(size))


def test_epochs_and_seeds_differ_and_are_unbiased():
    epochs = [tuple(Random(0).shuffled(e * 24 + i, 24) for i in range(24)) for e in range(600)]
    assert len(set(epochs)) == 600
    assert epochs[0] != tuple(Random(1).shuffled(i, 24) for i in range(24))
    firsts = Counter(epoch[0] for epoch in epochs)
    assert (
        sum((firsts[item] - 25) ** 2 / 25 for item in range(24)) < 50
    )  # χ², 23 degrees, p = 0.001


def test_every_sample_phase_and_step_draws_its_own():
    run = build(one_block(MAIN), "run={micro_batch=2, critic_updates=2}")
    batches = [batch for step in (1, 2) for update in run.batches(step) for batch in update]
    assert [place for batch in batches for place in batch.positions] == list(range(24))
    assert len({draw for batch in batches for draw in batch.uniform("t")}) == 24
    assert len(torch.cat([batch.normal("noise", (1,)) for batch in batches]).unique()) == 24


def test_a_non_finite_gradient_stops_the_run_before_the_optimizer():
    run = build(FINETUNE, plugin("fault", "Fault"), "plugins.fault.what=poison")
    train_step(run)
    before = snapshot(run.roles["student"].parameters)
    with pytest.raises(RunError, match="non-finite gradient in role student at step 2"):
        train_step(run)
    assert identical(before, run.roles["student"].parameters)


def test_an_allowed_non_finite_update_is_skipped():
    train(
        FINETUNE,
        "out",
        plugin("fault", "Fault"),
        "plugins.fault.what=poison",
        "run.skip_nonfinite=1",
    )
    assert [entry["student_grad_norm"] is None for entry in read_log("out")] == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in saved_weights("out").values())


def test_an_error_names_plugin_hook_and_step():
    with pytest.raises(ZeroDivisionError, match="plugin 'fault', hook before_step, at step 2"):
        train(FINETUNE, "out", plugin("fault", "Fault"), "plugins.fault.what=raise")


@pytest.mark.parametrize("recipe", [MAIN, "finetune", "ode_init", "predictor_v4_stage1"])
def test_an_outside_loss_on_the_sample_changes_the_weights(recipe):
    def weights_after_training(folder, *overrides):
        run = train(
            one_block(recipe), folder, "run.steps=2", "checkpoint.enabled=false", *overrides
        )
        roles = run.roles.values()
        return {(role.name, name): t for role in roles for name, t in role.parameters.items()}

    extra = weights_after_training("extra", plugin("mine", "Regulariser"))
    assert read_log("extra")[0]["energy"] > 0
    assert not identical(weights_after_training("plain"), extra)


def test_two_terms_may_not_share_a_name():
    with pytest.raises(UsageError, match="energy"):
        train(FINETUNE, "out", plugin("a", "Regulariser"), plugin("b", "Regulariser"))


def test_hooks_run_in_recipe_order():
    run = build(FINETUNE, plugin("mine", "Regulariser"))
    terms = run.call("student_loss", batch=run.batches(1)[0][0])
    assert [name for term in terms for name in term] == ["flow_loss", "energy"]


def test_the_summary_and_plain_progress_lines(cli, line):
    printed = cli(line[0], *flags(quick(line[1], "run.micro_batch=2")), "--output", "out").out
    assert "8 parameters, 8 trainable" in printed
    assert "micro-batch 2 × accumulation 2" in printed
    assert "step 3/3  fit " in printed
    assert "\x1b" not in printed


def test_garbage_is_collected_at_the_interval_only(line):
    during = []

    def record(phase, info):
        if phase == "start" and not gc.isenabled():
            during.append(info["generation"])

    gc.callbacks.append(record)
    try:
        train(line[0], "out", line[1], "run.steps=7", "run.gc_every=3")
    finally:
        gc.callbacks.remove(record)
    assert during == [2, 2]
    assert gc.isenabled()


def test_muon_equals_pytorchs(line):
    from fvtrain_plugins.optim.muon import MuonWithAdam

    torch.manual_seed(0)
    start, gradients = torch.randn(2, 24, 8), torch.randn(3, 2, 24, 8)
    ours, theirs = ([matrix.clone().requires_grad_() for matrix in start] for _ in range(2))
    group = {
        "params": [(f"blocks.{n}", p) for n, p in enumerate(ours)],
        "lr": 0.01,
        "weight_decay": 0.1,
    }
    optimizers = MuonWithAdam([group], RoleOptions(), 2.0), torch.optim.Muon(theirs, 0.02, 0.1)
    for step in gradients:
        for optimizer, weights in zip(optimizers, (ours, theirs), strict=True):
            for weight, gradient in zip(weights, step, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
    moved, expected = torch.stack(ours) - start, torch.stack(theirs) - start
    assert (moved - expected).norm() < 0.03 * expected.norm()  # theirs rounds in bf16


def test_weights_only_saves_have_their_own_interval(line):
    train(
        line[0], "out", line[1], "run.steps=6", "checkpoint.weights_every=2", "checkpoint.every=3"
    )
    assert sorted(path.name for path in Path("out").glob("*_step_*")) == [
        "checkpoint_step_00003",
        *(f"weights_step_0000{step}" for step in (2, 4, 6)),
    ]
    assert not Path("out/weights_step_00006/resume").exists()
    weights = (
        load_file(f"out/{name}/student.safetensors") for name in ("weights_step_00006", "latest")
    )
    assert identical(*weights)
