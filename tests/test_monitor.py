from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from fvtrain import train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.performance.devices import peak_tflops
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED
from fvtrain_plugins.wan.transformer import Wan
from fvtrain_plugins.wan.work import count_work
from helpers import MAIN, PLAIN_FORM, build, read_log, train
from shallow import shallow

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
WAN_SHAPE = (1, 16, 21, 60, 104)


def published(size):
    return DEFAULTS | PUBLISHED[f"Wan-AI/Wan2.1-T2V-{size}-Diffusers"]["transformer/config.json"]


def operator_counter():
    formulas = {
        CPU_ATTENTION: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda gradient, q, k, v, *_, **__: 2 * sdpa_flop_count(q, k, v)
        ),
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


def monitored(run, work):
    """The monitor's metrics for `work` as a step of one second, and PyTorch's count of it."""
    perf = run.services["monitor"]
    perf.before_step(run)
    with operator_counter() as counter:
        work()
    run.metrics = {"step_time_s": 1.0}
    perf.after_step(run)
    return run.metrics, counter.get_total_flops() / 1e12


@pytest.mark.parametrize(
    ("recipe", "extras", "density"),
    [
        ("finetune", {}, 1),
        ("finetune", {"causal": Causal(2)}, 2 / 3),
        ("finetune", {"causal": Causal(1, window=3, sink=1)}, 15 / 36),
        ("finetune", {"causal": Causal(2), "clean": torch.zeros(2, 12, 6, 4, 4)}, 1 / 3),
        ("dmd_vsa", {}, 1 / 2),
    ],
)
@pytest.mark.parametrize("learning", [False, True])
def test_flops_of_a_call_equal_pytorchs_count(recipe, extras, density, learning):
    run = build(shallow(recipe))
    inputs = torch.zeros(2, 12, 6, 4, 4), torch.full((2,), 500.0), torch.zeros(2, 2, 16)

    @torch.set_grad_enabled(learning)
    def call():
        velocity = sampler_of(run).student.at(500)(*inputs, **extras)
        if learning:
            velocity.sum().backward()

    metrics, counted = monitored(run, call)
    assert metrics["perf/estimated_tflops_per_gpu"] == pytest.approx(counted, rel=0.02)
    assert metrics["perf/attention_density"] == pytest.approx(density)
    assert metrics["perf/role/student/backward_forwards"] == learning


@pytest.mark.parametrize(
    ("schedule", "window", "calls"), [("FFFF", 6, (14, 0)), ("FF", 3, (8, 0)), ("FPPP", 6, (5, 9))]
)
def test_flops_of_cached_and_predictor_calls_equal_pytorchs_count(schedule, window, calls):
    run = build(shallow(MAIN), PLAIN_FORM, f"plugins.sampler.window={window}")
    request = Request.of(run, ["a red disc moving up"] * 2, 0)
    metrics, counted = monitored(run, lambda: request.latents(sampler_of(run).sampler, schedule))
    assert metrics["perf/estimated_tflops_per_gpu"] == pytest.approx(counted, rel=1e-3)
    assert tuple(metrics[f"perf/role/{r}/forward_calls"] for r in ("student", "predictor")) == calls


def test_the_published_models_cost_what_is_known():
    found = [count_work(published(size), WAN_SHAPE, 512).flops / 1e12 for size in ("1.3B", "14B")]
    assert [round(tflop, 1) for tflop in found] == [283.0, 1678.4]


def test_a_step_logs_every_metric_for_every_role():
    run = train(
        shallow("moe_dmd"),
        "out",
        "run.steps=1",
        "checkpoint.enabled=false",
        "plugins.perf.peak_tflops=2",
    )
    perf = {n.removeprefix("perf/"): v for n, v in run.metrics.items() if n.startswith("perf/")}
    assert {name for name in perf if "/" not in name} == {
        *("steps_per_sec", "samples_per_sec", "model_forward_calls", "causal_chunks"),
        *("query_latent_frames_per_sec", "query_tokens_per_sec", "attention_density"),
        *("estimated_tflops_per_gpu", "peak_tflops_per_gpu", "estimated_mfu"),
    }
    by_role = [perf[f"role/{name}/estimated_tflops_per_gpu"] for name in run.roles]
    assert len(by_role) == 6 and perf["estimated_mfu"] == pytest.approx(sum(by_role) / 2)
    assert perf["samples_per_sec"] == pytest.approx(4 / run.metrics["step_time_s"])


def test_a_fault_in_the_monitor_warns_once(monkeypatch, capsys):
    monkeypatch.delattr(Wan, "work")
    run = train(shallow("finetune"), "out")
    assert capsys.readouterr().err.count("perf: its figures are incomplete") == 1
    assert len(read_log("out")) == 3 and "perf/estimated_tflops_per_gpu" not in run.metrics
    assert "perf/query_tokens_per_sec" not in run.metrics and run.metrics["perf/steps_per_sec"]
    assert Path("out/checkpoint_final").is_dir()


def test_peaks_are_matched_on_whole_words():
    names = (
        "NVIDIA GB200",
        "NVIDIA B200",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA A40",
        "NVIDIA RTX A4000",
        "NVIDIA H100 PCIe",
        "NVIDIA A100 80GB PCIe",
    )
    assert [peak_tflops(name) for name in names] == [2500, 2250, 312, 149.7, None, 756.5, 312]


@pytest.mark.parametrize("recipe", [MAIN, "moe_dmd", "finetune_vsa"])
def test_each_update_reads_from_the_device_once(recipe):
    reading = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}
    run, reads = build(shallow(recipe)), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in reading | {"__index__"}:
                reads.append((run.regions[0], function.__name__))
            return function(*args, **kwargs or {})

    with Watch():
        train_step(run)
    critic = [("critic_update", "tolist")] * run.settings.run.critic_updates
    assert reads == [*critic, ("student_update", "tolist")]
