"""From clips to a model that stock diffusers runs, and from a stock pipeline to the main job."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file

from fvtrain import Random
from fvtrain.cli import main
from fvtrain_plugins.api import flow
from fvtrain_plugins.wan.keys import to_diffusers, to_original
from fvtrain_plugins.wan.scheduler import scheduler_config
from helpers import MAIN, flags, identical, quick, relative_error, train
from made_data import noise_clip, write_clip
from shallow import shallow
from tiny_pipeline import stock_transformer

pytestmark = pytest.mark.slow

PROMPT = "a cat"


@pytest.fixture
def sample(cli, videos):
    def run(source, *options):
        videos.clear()
        cli("sample", source, "--prompt", PROMPT, "--seed", 7, "--output", "videos", *options)
        return videos[-1]

    return run


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, pipeline):
    """Both pipelines have the same encoders."""
    folder = tmp_path_factory.mktemp("dataset")
    for number in range(4):
        write_clip(folder / f"clips/{number}.mp4", noise_clip(number, width=32))
        (folder / f"clips/{number}.txt").write_text("a clip")
    shape = ["--frames", 5, "--height", 16, "--width", 32]
    command = ["preprocess", folder / "clips", "--model", pipeline, *shape]
    assert main([*map(str, command), "--output", str(folder / "data")]) == 0
    return folder / "data"


def stock_sample(pipe, steps):
    noise = Random("sample", 7, 0, "noise.0").normal((4, 2, 2, 4))[None]
    shape = {"num_frames": 5, "height": 16, "width": 32, "max_sequence_length": 512}
    video = pipe(
        PROMPT,
        "blurry",
        num_inference_steps=steps,
        guidance_scale=3,
        latents=noise,
        output_type="pt",
        **shape,
    )
    return video.frames[0].transpose(0, 1) * 2 - 1


@pytest.mark.parametrize("kind", ["one expert", "two experts", "lora", "two experts with lora"])
def test_from_clips_to_the_stock_pipeline(
    cli, sample, dataset, pipeline, two_expert_pipeline, kind
):
    model = two_expert_pipeline if "two" in kind else pipeline
    overrides = [
        *(
            "plugins.nano.enabled=false",
            "plugins.nano_videos.enabled=false",
            f"plugins.parquet.path={dataset}",
        ),
        f"plugins.wan={{model='{model}', frames=5, width=32}}",
        "plugins.sampler={steps=4, guidance=3.0, negative_prompt='blurry'}",
        *(
            "roles.student={lr=0.03, warmup=0, schedule='constant'}",
            "plugins.ema.decay=0.5",
            "run.steps=6",
        ),
        *["plugins.lora={rank=2, alpha=6, targets=['to_q', 'to_v', 'to_out.0', 'ffn.net.2']}"]
        * ("lora" in kind),
    ]
    run = train("moe_finetune" if "two" in kind else "finetune", "run", *overrides)
    assert all(role.updates for role in run.roles.values())
    ours = sample("run")
    cli("export", "run", "--output", "export")
    # A fine-tune keeps its model's scheduler, so Euler's takes the place of that.
    euler = FlowMatchEulerDiscreteScheduler.from_config(
        scheduler_config(flow.spaced_timesteps(4, 3.0), 3.0, renoise=False)[0]
    )
    exported = WanPipeline.from_pretrained("export", scheduler=euler)
    assert relative_error(stock_sample(exported, 4), ours) < 1e-4
    assert "lora" in kind or torch.equal(sample("export"), ours)
    untrained = WanPipeline.from_pretrained(model, scheduler=exported.scheduler)
    assert relative_error(stock_sample(untrained, 4), ours) > 1e-2

    cli("export", "run", "--raw", "--output", "raw")
    raw = sample("raw")
    assert relative_error(raw, sample("run", "--raw")) < 1e-4 < relative_error(raw, ours)
    if "lora" in kind:
        cli("export", "run", "--adapter", "--output", "adapter")
        untrained.load_lora_weights("adapter", weight_name="pytorch_lora_weights.safetensors")
        if "two" in kind:
            second = {
                "weight_name": "pytorch_lora_weights_2.safetensors",
                "load_into_transformer_2": True,
            }
            untrained.load_lora_weights("adapter", **second)
        assert relative_error(stock_sample(untrained, 4), ours) < 1e-4
        assert torch.equal(sample("adapter"), ours)


@pytest.mark.parametrize(
    ("steps", "shift"),
    [
        (1, 1),
        ([1000, 757], 1),
        ([1000, 757, 522], 1),
        ([1000, 750, 500, 250], 5),
        (48, 3),
        (40, 12),
    ],
)
def test_the_stock_scheduler_visits_the_exported_timesteps(steps, shift):
    timesteps = flow.spaced_timesteps(steps, shift)
    config, exact = scheduler_config(timesteps, shift, renoise=True)
    scheduler = FlowMatchEulerDiscreteScheduler.from_config(config)
    scheduler.set_timesteps(len(timesteps))
    assert exact
    assert scheduler.timesteps.tolist() == pytest.approx(timesteps, abs=0.01)


@pytest.mark.parametrize(("steps", "shift"), [(4, 7), (8, 1), (6, 7), (10, 3), (16, 7)])
def test_a_step_on_the_boundary_stays_with_its_expert(steps, shift):
    timesteps = flow.spaced_timesteps(steps, shift)
    config, exact = scheduler_config(timesteps, shift, renoise=True, boundary=875)
    scheduler = FlowMatchEulerDiscreteScheduler.from_config(config)
    scheduler.set_timesteps(steps)
    assert exact
    assert (scheduler.timesteps >= 875).tolist() == [timestep >= 875 for timestep in timesteps]


def test_a_list_that_the_stock_scheduler_cannot_take_is_reported(cli):
    steps = "plugins.sampler.steps=[1000, 990, 400, 390]"
    said = cli("export", "dmd", "--set", steps, "--output", "export").err
    assert "no stock scheduler visits these timesteps" in said
    assert json.loads(Path("export/fvtrain.json").read_text())["timesteps"] == [1000, 990, 400, 390]


def test_the_main_job_on_a_stock_pipeline_and_a_self_forcing_file(cli, sample, pipeline):
    full = stock_transformer(9).state_dict()
    torch.save(
        {
            "generator_ema": {
                f"model._fsdp_wrapped_module.{to_original(n)}": t for n, t in full.items()
            }
        },
        "sf.pt",
    )
    Path("prompts.txt").write_text("a cat\na dog, running\n")
    shared = [
        *(
            "plugins.nano.enabled=false",
            "plugins.prompts.path=prompts.txt",
            "plugins.wan.roles.student.weights=sf.pt",
        ),
        *(
            f"plugins.wan={{model='{pipeline}', frames=13}}",
            "plugins.predictor_v4.source_blocks=[0, 2]",
        ),
        *("run.steps=2", "run.global_batch=1"),
    ]
    train("predictor_v4_stage1", "stage1", *shared, "plugins.prompts.cache=true")
    stage2 = [
        *(
            "plugins.predictor_v4={init='stage1/latest/predictor.safetensors', init_step=2}",
            "plugins.ema.start=0",
            "run.critic_updates=1",
        ),
        *(
            "plugins.wan.roles.critic.weights=false",
            "plugins.before_after={enabled=true, teacher_steps=2}",
        ),
    ]
    cli(MAIN, *flags(quick(*shared, *stage2)), "--output", "run")
    assert Path("run/samples/contact_sheet.png").exists()
    ours = sample("run")
    assert ours.shape == (3, 13, 16, 16)
    assert "no judge" in cli("eval", "run", status=2).err

    cli("export", "run", "--output", "export")
    models = torch.load("export/model.pt", weights_only=True)
    for key, file in {
        "generator": "student",
        "generator_ema": "student_ema",
        "critic": "critic",
    }.items():
        assert "model.head.head.weight" in models[key]
        assert identical(
            {to_diffusers(n): t for n, t in models[key].items()},
            load_file(f"run/latest/{file}.safetensors"),
        )
    for used in ("run", "stage1"):
        shutil.rmtree(used)
    Path("sf.pt").unlink()
    assert torch.equal(sample(Path("export").rename("moved")), ours)


def test_nano_exports_both_experts_with_their_boundary_and_trains_on(cli):
    train(shallow("moe_finetune"), "run", "run.global_batch=1")
    cli("export", "run", "--output", "export")
    assert json.loads(Path("export/model_index.json").read_text())["boundary_ratio"] == 0.875
    for folder, role in (("transformer", "student_high"), ("transformer_2", "student_low")):
        stock = WanTransformer3DModel.from_pretrained("export", subfolder=folder)
        assert identical(stock.state_dict(), load_file(f"run/latest/{role}.safetensors"))
    assert "is not empty" in cli("export", "run", "--output", "export", status=2).err
    assert (
        "needs a student that was trained with LoRA"
        in cli("export", "run", "--adapter", "--output", "x", status=2).err
    )
    assert (
        "has two experts" in cli("check", "dmd", "--set", "plugins.wan.model=export", status=2).err
    )
    moved = flags(["plugins.wan.model=export", "plugins.moe_boundary.boundary=0.8"])
    assert "was trained for 0.875" in cli("check", "moe_dmd", *moved, status=2).err
