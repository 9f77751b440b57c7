"""The kinds of image-to-video Wan, against stock diffusers."""

from pathlib import Path

import pytest
import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    WanImageToVideoPipeline,
    WanTransformer3DModel,
)
from safetensors.torch import save_file

from fvtrain import UsageError
from fvtrain_plugins.api import Cache, Condition, sampler_of
from fvtrain_plugins.data.image_prompts import read_images
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import sampling_run
from fvtrain_plugins.wan.keys import to_original
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED
from fvtrain_plugins.wan.scheduler import scheduler_config
from fvtrain_plugins.wan.transformer import Wan
from helpers import identical, relative_error
from made_data import noise_image
from test_wan import assert_same_values_and_gradients
from tiny_pipeline import CLIP_TOKENS, IMAGE_KINDS

SAMPLER = {"steps": 4, "shift": 5.0, "solver": "euler", "guidance": 3.0, "negative_prompt": "dull"}


def models(folder):
    stock = WanTransformer3DModel.from_pretrained(folder / "transformer")
    ours = Wan(stock.config)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def inputs(kind):
    """Latents, timesteps, text and extras. The stock model counts on 512 tokens of text."""
    torch.manual_seed(0)
    extras = {} if kind == "replacing" else {"known_frames": torch.randn(2, 8, 4, 4, 6)}
    if "image_dim" in IMAGE_KINDS[kind]:
        count = 2 if kind == "first_and_last" else 1
        extras["image_features"] = torch.randn(2, count * CLIP_TOKENS, 8)
    return torch.randn(2, 4, 4, 4, 6), torch.rand(2) * 1000, torch.randn(2, 512, 16), extras


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_the_forward_and_its_gradients_equal_stock(image_pipeline, kind):
    (ours, stock), (x, t, text, extras) = models(image_pipeline(kind)), inputs(kind)
    if kind == "replacing":
        given = torch.randn(2, 4, 1, 4, 6)
        output = ours(*Condition(text, given=given).as_shown(x, t), text)
        per_token = torch.cat([torch.zeros(2, 6), t[:, None].expand(2, 18)], dim=1)
        expected = stock(torch.cat([given, x[:, :, 1:]], dim=2), per_token, text)
    else:
        output, features = ours(x, t, text, **extras), extras.get("image_features")
        if features is not None:
            features = features.reshape(-1, CLIP_TOKENS, 8)  # it takes each image as a row
        expected = stock(torch.cat([x, extras["known_frames"]], dim=1), t, text, features)
    assert_same_values_and_gradients(ours, stock, output, expected.sample)


@torch.no_grad()
def test_chunks_from_a_cache_see_their_own_part_of_the_image(image_pipeline):
    (ours, _), (x, t, text, extras) = models(image_pipeline("clip")), inputs("clip")
    causal, clean, chunks = Causal(2), torch.randn_like(x), []
    cache = Cache(causal)
    for start in (0, 2):
        own, frames = (
            Condition(text, extras).frames(start, start + 2).extras,
            slice(start, start + 2),
        )
        chunks.append(ours(x[:, :, frames], t, text, cache=cache, **own))
        ours(clean[:, :, frames], t * 0, text, cache=cache, keys_only=True, **own)
        cache.append(cache.take_features().layers)
    forced = ours(x, t, text, causal=causal, clean=clean, **extras)
    assert relative_error(torch.cat(chunks, dim=2), forced) < 1e-5


def opened(folder, **wan):
    tables = {"wan": {"model": str(folder), "frames": 9, "height": 32, "width": 64} | wan}
    if (folder / "transformer_2").exists():
        tables["moe_boundary"] = {"boundary": 0.9}
    run = sampling_run(tables | {"sampler": SAMPLER}, Path.cwd(), ())
    run.call("setup")
    return run


@pytest.mark.parametrize(
    ("kind", "count"),
    [("clip", 1), ("first_and_last", 2), ("experts", 1), ("experts", 2), ("replacing", 1)],
)
def test_a_sampling_run_equals_the_stock_pipelines(image_pipeline, kind, count):
    paths = [Path(f"{number}.png") for number in range(count)]
    first, *last = (noise_image(path, seed, width=64) for seed, path in enumerate(paths))
    run = opened(image_pipeline(kind))
    sampler = sampler_of(run).sampler
    request = Request.of(run, ["a cat"], seed=0, images=[read_images(paths, (32, 64))])
    stock = WanImageToVideoPipeline.from_pretrained(image_pipeline(kind))
    config, _ = scheduler_config(sampler.timesteps, 5.0, renoise=False)
    stock.scheduler = FlowMatchEulerDiscreteScheduler.from_config(config)
    expected = stock(
        *(first, "a cat", "dull", 32, 64, 9),
        num_inference_steps=4,
        guidance_scale=3,
        latents=request.noise("noise.0"),
        last_image=last[0] if last else None,
        output_type="latent",
    ).frames
    assert (request.latents(sampler, "FFFF") - expected).abs().max() < 1e-4
    other = Request.of(run, ["a cat"], seed=0, images=[-read_images(paths, (32, 64))])
    assert (other.latents(sampler, "FFFF") - expected)[:, :, 1:].abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Wan2.1-I2V-14B-480P", 16_394_878_784),
        ("Wan2.2-I2V-A14B", 14_288_901_184),
        ("Wan2.2-TI2V-5B", 4_999_787_712),
    ],
)
def test_parameter_counts_at_real_size(name, count):
    with torch.device("meta"):
        model = Wan(DEFAULTS | PUBLISHED[f"Wan-AI/{name}-Diffusers"]["transformer/config.json"])
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_original_names_are_those_that_diffusers_converts(image_pipeline):
    folder = image_pipeline("clip")
    weights = models(folder)[1].state_dict()
    save_file({to_original(name): tensor for name, tensor in weights.items()}, "wan.safetensors")
    converted = WanTransformer3DModel.from_single_file(
        "wan.safetensors", config=str(folder / "transformer"), local_files_only=True
    )
    assert to_original("blocks.0.attn2.add_k_proj.bias") == "blocks.0.cross_attn.k_img.bias"
    assert identical(converted.state_dict(), weights)
    run = opened(folder, roles={"student": {"weights": "wan.safetensors"}})
    assert identical(run.roles["student"].module.state_dict(), weights)


def test_a_model_is_never_given_a_condition_of_another_kind(image_pipeline, pipeline):
    def student(folder):
        return {"roles": {"student": {"model": str(folder)}}}

    for folder, options, expected in (
        (pipeline, student(image_pipeline("clip")), "is an image-to-video model with CLIP"),
        (image_pipeline("clip"), student(pipeline), "no input channels for an image"),
        (image_pipeline("clip"), {"images": "first_and_last"}, "cannot be 'first_and_last'"),
        (image_pipeline("clip"), {"images": False}, "is false, but"),
        (image_pipeline("replacing"), {"images": "first_and_last"}, "cannot end a video"),
        (image_pipeline("replacing"), {"height": 48}, "must be a multiple of 32"),
    ):
        with pytest.raises(UsageError, match=expected):
            opened(folder, **options)
