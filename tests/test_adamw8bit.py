"""The 8-bit optimizer, against torchao's own and against AdamW."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fvtrain import UsageError
from fvtrain_plugins.optim import adamw8bit
from helpers import assert_close_logs, assert_same_run, build, relative_error, train
from shallow import shallow
from simulated import on_simulated_gpu

RECIPE = shallow("finetune")
EIGHT_BIT = ("plugins.adamw8bit={}", "roles.student.optimizer=adamw8bit")


def after_steps(make, shape, steps=5):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    weight = start.clone().requires_grad_()
    optimizer = make([{"params": [weight], "lr": 0.01, "weight_decay": 0.1}])
    for _ in range(steps):
        weight.grad = torch.randn(shape, generator=generator) + 0.5
        optimizer.step()
    return weight.detach() - start, optimizer.state[weight]


def ours(groups):
    return adamw8bit.QuantisedAdamW(groups, SimpleNamespace(betas=(0.8, 0.95), eps=1e-6))


def test_the_update_is_torchaos_and_near_adamws_with_a_quarter_of_the_state():
    from torchao.optim import AdamW8bit

    change, state = after_steps(ours, (16, 512))
    with torch.compiler.set_stance("force_eager"):
        theirs, _ = after_steps(lambda x: AdamW8bit(x, betas=(0.8, 0.95), eps=1e-6), (16, 512))
    assert torch.equal(change, theirs)
    exact, _ = after_steps(lambda x: torch.optim.AdamW(x, betas=(0.8, 0.95), eps=1e-6), (16, 512))
    assert 1e-4 < relative_error(change, exact) < 0.03
    assert sum(tensor.nbytes for tensor in state.values()) < 0.26 * 2 * exact.nbytes


@pytest.mark.parametrize("shape", [(8192,), (4, 4), (1024, 7)])
def test_vectors_and_small_or_odd_matrices_keep_exact_moments(shape):
    exact, _ = after_steps(lambda x: torch.optim.AdamW(x, betas=(0.8, 0.95), eps=1e-6), shape)
    assert relative_error(after_steps(ours, shape)[0], exact) < 1e-4


@pytest.mark.slow
def test_a_large_weights_compiled_update_is_the_same(monkeypatch):
    """It is traced, but not built, as Inductor's C++ takes most of a minute."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    eager, _ = after_steps(ours, (16, 512))
    monkeypatch.setattr(adamw8bit, "FEWEST_COMPILED", 1)
    assert relative_error(after_steps(ours, (16, 512))[0], eager) < 1e-3


def assert_exact_resume(train, *overrides):
    train(RECIPE, "whole", *EIGHT_BIT, *overrides)
    train(RECIPE, "parts", *EIGHT_BIT, *overrides, stop_after=1)
    train(RECIPE, "parts", *EIGHT_BIT, *overrides, resume=True)
    assert_same_run("whole", "parts")


@pytest.mark.slow
def test_it_resumes_exactly_on_two_ranks_and_moves_between_layouts(on_two_ranks):
    assert_exact_resume(lambda *x, **options: on_two_ranks(train, *x, **options))
    train(RECIPE, "moved", *EIGHT_BIT, stop_after=1)
    on_two_ranks(train, RECIPE, "moved", *EIGHT_BIT, resume=True, stop_after=2)
    train(RECIPE, "moved", *EIGHT_BIT, resume=True)
    assert_close_logs("whole", "moved", 1e-3)


@pytest.mark.parametrize("offload", ["false", "true"])
@on_simulated_gpu
def test_it_resumes_exactly_on_a_gpu(offload):
    small = "run={global_batch=1, deterministic=true}"
    assert_exact_resume(
        train, small, "plugins.wan.operators=plain", f"roles.student.offload={offload}"
    )


def test_without_torchao_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(adamw8bit, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"fvtrain\[8bit\]"):
        build(RECIPE, *EIGHT_BIT)
