import json
from pathlib import Path

import pytest
import torch

from fvtrain import Run, UsageError, load_recipe, train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.performance.devices import DEVICES, Device
from fvtrain_plugins.planning import plan, savings
from fvtrain_plugins.planning.dry_run import Cost, dry_run, workers
from fvtrain_plugins.planning.fakes import Replay, fake_tensors
from fvtrain_plugins.planning.layout import layout_overrides, with_overrides
from fvtrain_plugins.planning.meter import Meter
from fvtrain_plugins.planning.stand_ins import models_and_data
from fvtrain_plugins.planning.text import verdict
from fvtrain_plugins.sampling.request import Request
from helpers import MAIN, OUTSIDE_LOSSES, PLAIN_FORM, build, flags, quick
from measuring import peak_bytes
from shallow import shallow
from test_monitor import operator_counter
from tiny_pipeline import save_pipeline


def wider(blocks, head_size, frames, side):
    config = {"num_layers": blocks, "attention_head_dim": head_size, "ffn_dim": 8 * head_size}
    folder = save_pipeline(Path("model").resolve(), transformer=config)
    shape = f"frames = {frames}, height = {side}, width = {side}"
    return [
        "plugins.nano.enabled=false",
        "plugins.prompts.cache=true",
        f"plugins.wan={{model = '{folder}', roles.student.weights = false, {shape}}}",
    ]


SIZES = {
    "nano": lambda: (
        "predictor_v4_joint",
        [
            *("run.global_batch=32", "run.critic_updates=1", "plugins.rollout.exit_step=1"),
            "plugins.wan.frames=4",
        ],
    ),
    "activations": lambda: (
        "self_forcing_dmd",
        [
            *wider(5, 32, 13, 128),
            *("run.global_batch=2", "run.micro_batch=1", "plugins.rollout.exit_step=0"),
            "run.critic_updates=1",
            *("roles.student.recompute_every=1", "roles.critic.recompute_every=1"),
        ],
    ),
    "outside losses": lambda: (
        "dmd",
        [*OUTSIDE_LOSSES, "plugins.hidden_gan.layers=[1, 7]", "plugins.rollout.exit_step=1"],
    ),
    "weights": lambda: (
        "dmd",
        [*wider(5, 128, 1, 32), "run.global_batch=1", "plugins.rollout.exit_step=1"],
    ),
}


def measure_real_run(recipe):
    """The allocator's peak in a second step, and PyTorch's count of a third step's FLOPs."""
    run = Run(recipe)

    def two_steps():
        run.call("setup")
        train_step(run)
        train_step(run)

    peak = peak_bytes(two_steps, torch.device("cpu"))
    with operator_counter() as counter:
        train_step(run)
    return peak, counter.get_total_flops() / run.settings.run.global_batch


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
def test_the_plan_matches_a_real_run(size):
    name, overrides = SIZES[size]()
    recipe = load_recipe(name, quick(*overrides, PLAIN_FORM))
    with plan.workers() as pool:
        planned = dry_run(recipe, 1, pool)
    peak, flops = measure_real_run(recipe)
    print(f"{size}: planned {planned.peak / 2**20:.1f} MiB, real {peak / 2**20:.1f} MiB")
    assert planned.peak == pytest.approx(peak, rel=0.01)
    assert planned.flops == pytest.approx(flops, rel=1e-3)


@pytest.mark.slow
def test_a_deeper_teacher_that_passes_gradient_has_its_activations_counted():
    overrides = quick(
        "plugins.wan.roles.teacher.model=fvtrain_plugins:nano/weights",
        # Convolutions have workspaces, which a plan leaves out.
        "plugins.gan={layers=[1, 7], head='attention', channels=16}",
        *("plugins.prompts.enabled=false", "plugins.nano_videos={}"),
        *("run.global_batch=16", "run.critic_updates=1", PLAIN_FORM),
    )
    recipe = load_recipe(shallow("dmd"), overrides)
    with plan.workers() as pool:
        planned = dry_run(recipe, 1, pool)
    peak, _ = measure_real_run(with_overrides(recipe, ["plugins.rollout.exit_step=1"]))
    assert planned.peak == pytest.approx(peak, rel=0.01)


@pytest.mark.slow
def test_a_process_that_has_trained_can_plan_a_job_that_splits_its_tokens():
    build(shallow("finetune"), "precision.compute=bfloat16")
    assert torch.distributed.get_world_size() == 1
    recipe = load_recipe(shallow("finetune"), quick("parallel.sequence=2"))
    with workers() as pool:  # the real ones, which cannot be forked from here
        assert dry_run(recipe, 2, pool, memory_only=True).peak > 0


def test_replayed_operators_give_what_real_ones_do():
    def work():
        x = torch.zeros(4, 6, 8)
        found = [x, x[1:, ::2], x.transpose(0, 2), *x.split(3), x.add_(1)]
        found += [x.long() * 2, x.long() * 2.0, x.transpose(0, 2).contiguous(), *x.max(1)]
        found.append(torch.view_as_complex(x.unflatten(2, (4, 2))).conj())
        found.append(x.clone().unsqueeze_(0))
        return [
            (t.shape, t.stride(), t.storage_offset(), t.dtype, t.is_conj(), t is x, shares(t, x))
            for t in found
        ]

    def shares(one, other):
        return one.untyped_storage() is other.untyped_storage()

    real = work()
    with fake_tensors() as mode, Meter(Replay(mode)).watching() as meter:
        assert work() == real
        first_peak, start = meter.peak_since(0), meter.mark()
        assert work() == real
        assert (meter.peak_since(start), meter.live) == (first_peak, 0)


@pytest.mark.slow
def test_flops_are_the_mean_over_exits():
    exits = "plugins.rollout={exit_weights=[1, 2, 4], other_exits={F-F=3}}"
    recipe = load_recipe("dmd", quick("plugins.sampler.steps=3", "run.critic_updates=1", exits))
    with plan.workers() as pool:
        mean = dry_run(recipe, 1, pool).flops
    each = []
    for exit_step in range(3):
        run = Run(with_overrides(recipe, [f"plugins.rollout.exit_step={exit_step}", PLAIN_FORM]))
        run.call("setup")
        with operator_counter() as counter:
            train_step(run)
        each.append(counter.get_total_flops() / 4)
    assert mean == pytest.approx((each[0] + (2 + 3) * each[1] + 4 * each[2]) / 10, rel=1e-6)


QUICK_STEP = ["plugins.rollout.exit_step=0", "run.critic_updates=1"]


@pytest.mark.slow
def test_sampling_costs_what_a_real_sample_does():
    run = build(MAIN, PLAIN_FORM, "plugins.sampler.schedule=FFFF/FP-P", "plugins.wan.frames=4")
    with plan.workers() as pool:
        recipe = with_overrides(run.recipe, QUICK_STEP)
        planned = dry_run(recipe, 1, pool, with_sampling=True).sampling
    assert list(planned) == ["FFFF", "FFFF/FP-P", "F--F", "F"]
    for schedule, flops in planned.items():
        with operator_counter() as counter:
            Request.of(run, [""], 0).latents(sampler_of(run).sampler, schedule)
        assert flops == pytest.approx(counter.get_total_flops(), rel=1e-6)


@pytest.mark.slow
def test_at_real_size_fppp_with_no_context_pass_costs_a_quarter_of_ffff():
    recipe = load_recipe("wan/predictor_v4_joint_1gpu", ["plugins.sampler.context_pass=false"])
    with plan.workers() as pool:
        flops = dry_run(with_overrides(recipe, QUICK_STEP), 1, pool, with_sampling=True).sampling
    print(flops)
    assert flops["FPPP"] <= 0.28 * flops["FFFF with the context pass"]


@pytest.mark.slow
def test_a_14b_run_that_does_not_fit_is_told_what_would(cli):
    def planned(*overrides):
        arguments = ["wan/finetune_14b", "--gpus", "16", "--json", *flags(overrides)]
        return json.loads(cli("plan", *arguments).out)

    without = "roles.student.recompute_every=0"
    found = planned(without, "plugins.sampler.steps=2")
    assert not found["fits"] and found["remedy"] == ["roles.student.recompute_every=1"]
    assert found["tflop_per_step_per_sample"] == pytest.approx(3 * 1678.4, rel=1e-3)
    assert found["roles_gib"]["student"]["optimizer"] == pytest.approx(
        14.29e9 * 8 / 16 / 2**30, 0.01
    )
    assert found["gpu_hours"] == pytest.approx(3 * 1678.4 * 32 * 4000 / 0.4 / 989.5 / 3600, 1e-3)


def test_a_remedy_comes_with_its_own_needs(monkeypatch):
    """Here the student's 60 GiB go to the host, and its step takes a third more work."""

    def cost_of(recipe, *_, **__):
        if not recipe.values["roles"]["student"].get("offload"):
            return Cost(3e15, 100 * 2**30, {}, flops_at_worst_exit=6e15)
        return Cost(0, 40 * 2**30, {}, host=60 * 2**30, flops_at_worst_exit=8e15)

    monkeypatch.setattr(plan, "dry_run", cost_of)
    recipe = load_recipe("wan/finetune", ["run={global_batch=1, steps=360}"])
    assert verdict(plan.Planner(recipe, 1, Device(1000, 80)).report(0.4)) == [
        "peak: 100.0 GiB of tensors, 113.0 with overheads, of 80: it does not fit",
        "it fits with --set roles.student.offload=true",
        "  none of these changes the results",
        "  peak: 40.0 GiB of tensors, 47.0 with overheads",
        "  host: 82 GiB of memory for each GPU",  # 60 × 1.1 + 16
        "  work: 4,000 TFLOP per step and sample",
        "  time: 10 s per step and 1.0 GPU-hours, at 40% MFU",
    ]


def test_nothing_is_advised_that_is_on_already_or_cannot_help():
    def advice(name, gpus, *overrides):
        planner = plan.Planner(load_recipe(name, overrides), gpus, None)
        rungs = savings.savings_of(
            planner.recipe, planner.outline, models_and_data(planner.recipe)
        ).exact
        return rungs, savings.last_resorts(planner.outline)[2:]

    rungs, ways = advice("wan/finetune", 1)
    assert ways == ["a multiple of 6 GPUs, to split each video over them", "LoRA for the student"]
    taken = [change for rung in rungs for change in rung]
    assert "roles.student.offload=true" in taken
    assert advice("wan/finetune_lora", 6, *taken, "parallel={shard=1, sequence=6}") == ([], [])


@pytest.mark.parametrize("gpus", [1, 6, 8, 12, 64, 128])
@pytest.mark.parametrize("name", ["wan/dmd", "wan/moe_dmd", "predictor_v4_joint"])
def test_the_layout_is_fitted_to_the_gpus(name, gpus):
    recipe = load_recipe(name)
    planner = plan.Planner(recipe, gpus, None)
    assert planner.outline.ranks.world == gpus
    assert name == "predictor_v4_joint" or (layout_overrides(recipe, gpus) == []) == (gpus == 64)


def test_there_is_room_to_stay_gathered_only_if_the_copy_fits_too():
    def room(device_gib):
        planner = plan.Planner(load_recipe("wan/dmd"), 64, Device(1, device_gib))
        return planner._room_for(Cost(0, 0, {}, 0, {"student": 10 * 2**30}), peak_gib=50)

    assert room(70) == ["roles.student.keep_gathered=true"]  # (50 + 10) × 1.1 + 3 = 69
    assert room(68) == []


def test_mistakes_are_named(cli):
    assert "H100" in cli("plan", "dmd", "--gpus", "1", "--device", "H10", status=2).err
    with pytest.raises(UsageError, match="Did you mean 'guidance'"):
        plan.Planner(load_recipe("dmd", ["plugins.dmd.guidanc=1"]), 1, None)


@pytest.mark.slow
def test_the_time_includes_adding_up_offloaded_gradients():
    def report(batch):
        settings = ["roles.critic.offload=true", "plugins.rollout.exit_step=0"]
        settings.append(f"run={{global_batch={batch}, micro_batch=1, critic_updates=2}}")
        return plan.Planner(load_recipe(shallow("dmd"), settings), 1, DEVICES["H100"]).report(0.4)

    one, four = report(1), report(4)
    size = sum(each.nbytes for each in build(shallow("dmd")).roles["critic"].parameters.values())
    assert one["seconds_offloading"] == 0
    assert four["seconds_offloading"] == pytest.approx(2 * 3 * size / 20e9)
    assert (four["host_gib"] - one["host_gib"]) * 2**30 == pytest.approx(1.1 * size)
    added = four["seconds_per_step"] - 4 * one["seconds_per_step"]
    assert added == pytest.approx(four["seconds_offloading"])
