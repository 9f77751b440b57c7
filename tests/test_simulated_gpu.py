"""The simulated GPU itself: it catches what it is there to catch, and computes the right values."""

import shutil

import pytest
import torch

import operator_oracle
import simulated_gpu
import vsa_oracle
from fvtrain import hookimpl
from fvtrain.testing import train_on_nano
from fvtrain_plugins.operators.fused import Fused
from shallow import shallow
from simulated import on_simulated_gpu


@on_simulated_gpu
def test_it_refuses_mixed_devices():
    host, first, second = (torch.ones(2, device=each) for each in ("cpu", "cuda:0", "cuda:1"))
    mistakes = [
        lambda: first + host,
        lambda: first * second,
        lambda: host.add_(first.sum()),
        lambda: torch.cat([first, host]),
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
    ]
    for mistake in mistakes:
        with pytest.raises(RuntimeError, match="Expected"):
            mistake()
    with pytest.raises(TypeError):
        first.numpy()
    total = first.to("cuda:1") + second * torch.tensor(2.0)
    assert total.device == second.device and total.tolist() == [3, 3]


@on_simulated_gpu
def test_it_refuses_a_triton_launch_from_another_device():
    x = torch.ones(1, 2, 8, device="cuda:1")
    with pytest.raises(RuntimeError, match="launches add_gated_forward on cuda:0, but X is on"):
        Fused().add_gated(x, x, x[:, :1])
    torch.cuda.set_device(1)
    assert Fused().add_gated(x, x, x[:, :1]).unique().item() == 2


WAITS = {
    "item": lambda x: x.sum().item(),
    "download": lambda x: x.cpu(),
    "mask": lambda x: x[x > 0],
    "upload": lambda x: torch.tensor([1.0], device=x.device),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@on_simulated_gpu
def test_it_fails_an_update_that_waits_once_more():
    from simulated_gpu.waits import ExtraWaits

    class Waiting:
        @hookimpl
        def student_loss(self, batch):
            wait(batch.data["latents"])

    for name, wait in WAITS.items():  # noqa: B007
        with pytest.raises(ExtraWaits, match=r"student_update of step 1 .*\n.*\n?.*test_simulated"):
            on_gpu = ["run.device=cuda", "run.global_batch=1"]
            train_on_nano(Waiting, name, recipe=shallow("finetune"), overrides=on_gpu)


@on_simulated_gpu
def test_its_memory_is_counted_limited_and_not_zeroed():
    from simulated_gpu.runtime import set_capacity

    before = torch.cuda.memory_allocated()
    unwritten = torch.empty(1000, device="cuda")
    assert unwritten.isnan().all() and torch.cuda.memory_allocated() == before + 4000
    set_capacity(before + 7000)
    with pytest.raises(torch.OutOfMemoryError):
        unwritten + 1
    del unwritten
    assert torch.cuda.memory_allocated() == before
    assert torch.ones(4).pin_memory()[2:].is_pinned() and not torch.ones(4).is_pinned()


@on_simulated_gpu
def test_its_stand_ins_for_the_triton_kernels_match_the_oracles():
    torch.use_deterministic_algorithms(True)
    for size in operator_oracle.SIZES:
        found = operator_oracle.errors(Fused(), size, torch.float32, "cuda")
        assert all(error < 2e-6 for error in found.values()), found
    for case in vsa_oracle.CASES:
        found = vsa_oracle.errors(case, "triton", torch.float16, 64, "cuda")
        assert all(error < 3e-3 for error in found), (case, found)


def test_it_says_why_it_cannot_be_built(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(simulated_gpu.Unavailable, match=r"it needs (g\+\+|Linux|a CPU build)"):
        simulated_gpu.build()
