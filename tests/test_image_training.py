"""Every method with an image, from clips or a prompt file to the stock pipeline."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, DiffusionPipeline, WanImageToVideoPipeline
from safetensors.torch import load_file

from fvtrain import Random, UsageError, train_step
from fvtrain_plugins.api import condition_of
from helpers import MAIN, assert_close_logs, build, flags, quick, read_log, relative_error, train
from made_data import (
    noise_clip,
    noise_image,
    read_rows,
    tensor_in,
    video_rows,
    write_clip,
    write_rows,
)
from tiny_pipeline import CLIP_TOKENS, VAE

pytestmark = pytest.mark.slow

KINDS = ["clip", "experts", "replacing"]
NO_NANO = [f"plugins.{name}.enabled=false" for name in ("nano", "nano_videos")]
PARQUET = ["plugins.prompts.enabled=false", "plugins.parquet.path=data"]
PROMPTS = ["plugins.prompts.path=cues.csv"]


@pytest.fixture
def model(image_pipeline):
    """The overrides that put a kind into a nano recipe."""

    def overrides(kind, frames=5, side=32):
        images = "first_and_last" if kind == "first_and_last" else "first"
        shape = f"frames={frames}, height={side}, width={side}, images='{images}'"
        experts = ["plugins.moe_boundary.boundary=0.9"] if kind == "experts" else []
        return [*NO_NANO, f"plugins.wan={{model='{image_pipeline(kind)}', {shape}}}", *experts]

    return overrides


def write_clips(sizes, frames=5):
    for number, (height, width) in enumerate(sizes):
        write_clip(f"clips/{number}.mp4", noise_clip(number, frames, height, width), fps=16)
        Path(f"clips/{number}.txt").write_text(f"clip {'abcdefgh'[number]}")


def write_prompts(count=4):
    for number in range(count):
        noise_image(f"images/{number}.png", number)
    lines = [f"images/{number}.png,clip {'abcdefgh'[number]}\n" for number in range(count)]
    Path("cues.csv").write_text("".join(["image,prompt\n", *lines]))


@pytest.mark.parametrize("kind", KINDS)
def test_from_clips_of_any_shape_to_the_stock_pipeline(cli, model, videos, kind):
    write_clips([(32, 128), (64, 64), (128, 32)] * 2)
    noise_image("clips/still.png", height=64, width=64)
    Path("clips/still.txt").write_text("a still")
    own = [*model(kind, side=64), *PARQUET, "run.global_batch=2", "roles.student.lr=0.02"]
    cutting = ("--buckets", "--fps", 16, "--output", "data")
    cli("preprocess", "clips", "--recipe", "finetune", *flags(own), *cutting)
    assert len({tuple(row["vae_latent_shape"]) for row in read_rows("data")}) == 4
    tuning = ["run.steps=4", "roles.student.warmup=0"]
    cli("finetune", *flags(quick(*own, *tuning)), "--output", "tuned")
    steps = "plugins.sampler={steps=4, shift=5.0, solver='euler'}"
    closing = "plugins.before_after={enabled=true, teacher_steps=2}"
    distilling = quick(
        *own, steps, "run={steps=2, critic_updates=1}", "plugins.dmd.shift=8", closing
    )
    distilling += ["plugins.validation={enabled=true, data_samples=1, at_start=false, seeds=[0]}"]
    cli("dmd", *flags(distilling), "--from", "tuned", "--output", "run")
    assert Path("run/samples/step_00002/FFFF_prompt0_seed0.mp4").exists()
    assert Path("run/samples/contact_sheet.png").exists()
    cli("export", "run", "--output", "export")

    videos.clear()
    image = noise_image("tall.png", 9, 128, 32)
    cli("sample", "run", "--prompt", "a cat", "--image", "tall.png", "--output", "videos")
    stock = DiffusionPipeline.from_pretrained("export")
    assert isinstance(stock, WanImageToVideoPipeline)
    stride = 16 if kind == "replacing" else 8
    noise = Random("sample", 0, 0, "noise.0").normal((4, 2, 128 // stride, 32 // stride))[None]
    options = {"num_inference_steps": 4, "guidance_scale": 1, "output_type": "pt"}
    frames = stock(image, "a cat", None, 128, 32, 5, latents=noise, **options).frames[0]
    assert relative_error(videos[0], frames.transpose(0, 1) * 2 - 1) < 1e-4
    file = "transformer/diffusion_pytorch_model.safetensors"
    start = load_file(Path(own[2].split("'")[1], file))
    assert relative_error(stock.transformer.proj_out.weight, start["proj_out.weight"]) > 0.01


@pytest.mark.parametrize("kind", ["clip", "first_and_last"])
def test_the_columns_are_fastvideos_and_hold_what_stock_computes(cli, image_pipeline, kind):
    write_clips([(32, 32)], frames=9)
    shape = ("--frames", 9, "--height", 32, "--width", 32)
    cli("preprocess", "clips", "--model", image_pipeline(kind), *shape, "--output", "data")
    (row,) = read_rows("data")
    stock, clip = (
        WanImageToVideoPipeline.from_pretrained(image_pipeline(kind)),
        noise_clip(0, 9, 32, 32),
    )
    ends = clip[[0, -1] if kind == "first_and_last" else [0]]
    first, *last = (torch.from_numpy(part).permute(2, 0, 1)[None] / 127.5 - 1 for part in ends)
    with torch.no_grad():
        _, known = stock.prepare_latents(
            first, 1, 4, 32, 32, 9, torch.float32, last_image=(last or [None])[0]
        )
        features = stock.encode_image(list(ends), "cpu").flatten(0, 1)
    np.testing.assert_allclose(tensor_in(row, "first_frame_latent"), known[0, 4:], atol=1e-5)
    np.testing.assert_allclose(tensor_in(row, "clip_feature"), features, atol=1e-5)
    assert row["pil_image_bytes"] == b""


def test_parquet_that_fastvideo_wrote_trains_as_it_is(model):
    rng = np.random.default_rng(0)
    columns = {
        "first_frame_latent": rng.normal(size=(4, 3, 4, 4)).astype(np.float32),
        "clip_feature": rng.normal(size=(CLIP_TOKENS, 8)).astype(np.float32),
        "pil_image": np.zeros((1, 3, 32, 32), np.float32),
    }
    write_rows("data/a.parquet", video_rows(range(4), (4, 3, 4, 4), **columns))
    run = build("finetune", *model("clip"), *PARQUET)
    extras = condition_of(run.batches(1)[-1][0]).extras
    mask, latents = extras["known_frames"][0].split(4)
    assert mask.mean((0, 2, 3)).tolist() == [1, 0]
    np.testing.assert_array_equal(latents, columns["first_frame_latent"][:, :2])
    np.testing.assert_array_equal(extras["image_features"][0], columns["clip_feature"])

    write_rows("data/a.parquet", video_rows(range(4), (4, 3, 2, 2)))
    batch = build("dmd", *model("replacing"), *PARQUET).batches(1)[-1][0]
    numbers = torch.tensor([[float(prompt.split()[1])] for prompt in batch.data["prompts"]])
    expected = (numbers - torch.tensor(VAE["latents_mean"])) / torch.tensor(VAE["latents_std"])
    torch.testing.assert_close(condition_of(batch).given[..., 0, 0, 0], expected)


@pytest.mark.parametrize("kind", ["clip", "replacing"])
def test_first_frames_in_parquet_are_the_prompt_files_images(cli, model, kind):
    write_prompts()
    arguments = ("--recipe", "dmd", *flags(model(kind)), "--first-frames", "--output", "data")
    cli("preprocess", "cues.csv", *arguments)
    assert "vae_latent_bytes" not in read_rows("data")[0]
    stored, live = (
        build("dmd", *model(kind), *own).batches(1)[-1][0].data for own in (PARQUET, PROMPTS)
    )
    order = [live["prompts"].index(prompt) for prompt in stored.pop("prompts")]
    del live["prompts"]
    torch.testing.assert_close(stored, {name: rows[order] for name, rows in live.items()})


@pytest.mark.parametrize("kind", ["clip", "replacing"])
def test_student_critic_and_both_teacher_branches_see_the_same_image(model, image_pipeline, kind):
    write_prompts(1)
    own = [
        "run.global_batch=1",
        "plugins.dmd.batch_guidance=false",
        "plugins.rollout.batch_critic=false",
    ]
    run, calls = build("dmd", *model(kind), *PROMPTS, *own), defaultdict(list)
    for name, role in run.roles.items():
        role.module.register_forward_pre_hook(
            lambda _, inputs, extras, name=name: calls[name].append((*inputs, extras)),
            with_kwargs=True,
        )
    run.step = 1
    train_step(run)
    assert calls.keys() == {"student", "critic", "teacher"}
    conditional, unconditional = calls["teacher"]
    assert not torch.equal(conditional[2], unconditional[2])
    vae = AutoencoderKLWan.from_pretrained(image_pipeline(kind) / "vae")
    image = torch.from_numpy(noise_clip(0, 1, 32, 32)).permute(3, 0, 1, 2)[None] / 127.5 - 1
    mean, deviation = (
        torch.tensor(VAE[name]).view(4, 1, 1, 1) for name in ("latents_mean", "latents_std")
    )
    expected = (vae.encode(image).latent_dist.mean - mean) / deviation
    for latents, timesteps, _, extras in (call for part in calls.values() for call in part):
        if kind == "clip":
            assert torch.equal(extras["image_features"], conditional[3]["image_features"])
            latents = extras["known_frames"][:, 4:]
        else:
            assert timesteps[0, 0] == 0 < timesteps[0, 1]
        torch.testing.assert_close(latents[:, :, :1], expected)


FRESH = "plugins.wan.roles={student.weights=false, critic.weights=false}"
NEW_PREDICTOR = "plugins.predictor_v4={init=false, source_blocks=[0, 1]}"
EXITS = "plugins.rollout={exit_step=2, history_gradient=true}"
METHODS = [
    ("finetune_vsa", "replacing", PARQUET),
    ("causal_init", "clip", PARQUET),
    ("causal_init", "replacing", PARQUET),
    ("ode_init", "experts", [*PROMPTS, "plugins.ode_regression.substeps=1"]),
    ("dmd_lora", "clip", [*PROMPTS, "plugins.lora.targets=['to_q', 'add_k_proj']"]),
    ("dmd_vsa", "first_and_last", PARQUET),
    ("self_forcing_dmd", "experts", [*PROMPTS, "plugins.wan.roles.student.weights=false"]),
    (
        "predictor_v4_stage1",
        "clip",
        [*PROMPTS, "plugins.wan.roles.student.weights=false", NEW_PREDICTOR],
    ),
    (MAIN, "clip", [*PROMPTS, FRESH, NEW_PREDICTOR, EXITS]),
    (MAIN, "replacing", [*PROMPTS, FRESH, NEW_PREDICTOR, EXITS]),
]


@pytest.mark.parametrize(
    ("recipe", "kind", "own"), METHODS, ids=[f"{r}-{k}" for r, k, _ in METHODS]
)
def test_every_method_takes_the_image_on_one_rank_and_split_over_two(
    on_two_ranks, cli, model, recipe, kind, own
):
    overrides = [*model(kind, frames=13), *own, "run.steps=2", "run.global_batch=2"]
    overrides += ["checkpoint.enabled=false", "plugins.sampler.shift=5"]
    if "dmd" in recipe:  # the main job keeps its two, whose rollouts share a batch
        overrides.append("run.critic_updates=1")
    if own is PARQUET:
        write_clips([(32, 32)] * 2, frames=13)
        cli(
            "preprocess",
            "clips",
            "--recipe",
            recipe,
            *flags(overrides),
            "--fps",
            16,
            "--output",
            "data",
        )
    write_prompts(2)
    train(recipe, "one", *overrides)
    on_two_ranks(train, recipe, "two", *overrides, "parallel.sequence=2")
    assert_close_logs("one", "two")
    if own is not PARQUET:
        noise_image("images/0.png", 7)
        train(recipe, "other", *overrides)
        assert read_log("other") != read_log("one")


def test_an_adapter_on_the_image_layers_loads_in_the_stock_pipeline(cli, model, image_pipeline):
    write_prompts()
    lora = ["plugins.lora.targets=['add_k_proj', 'add_v_proj']", "roles.student.lr=0.05"]
    train(
        "dmd_lora",
        "run",
        *model("clip"),
        *PROMPTS,
        *lora,
        "run={steps=2, global_batch=1, critic_updates=1}",
    )
    cli("export", "run", "--output", "export")
    cli("export", "run", "--adapter", "--output", "apart")
    merged = WanImageToVideoPipeline.from_pretrained("export").transformer.blocks[0].attn2
    stock = WanImageToVideoPipeline.from_pretrained(image_pipeline("clip"))
    before = stock.transformer.blocks[0].attn2.add_v_proj.weight.clone()
    stock.load_lora_weights(next(Path("apart").rglob("pytorch_lora_weights.safetensors")))
    stock.fuse_lora()
    after = stock.transformer.blocks[0].attn2.add_v_proj.weight
    assert relative_error(after - before, merged.add_v_proj.weight - before) < 1e-4


def test_data_without_the_images_that_the_model_needs_is_refused(cli, model, image_pipeline):
    write_clips([(32, 32)] * 4)
    Path("cues.csv").write_text("prompt\na cat\n")
    write_rows("data/a.parquet", video_rows(range(4), (4, 2, 4, 4)))
    ends = [*model("experts"), "plugins.wan.images=first_and_last"]
    cli("preprocess", "clips", "--recipe", "dmd", *flags(ends), "--output", "ends")
    for own, expected in (
        (PROMPTS, "has no image for each prompt, but the recipe takes a first image"),
        (PARQUET, "has no column first_frame_latent_bytes.*preprocess it with this recipe"),
        ([*PARQUET, "plugins.parquet.path=ends"], "was made with 2 images for each video"),
    ):
        with pytest.raises(UsageError, match=expected):
            build("dmd", *model("experts"), *own)
