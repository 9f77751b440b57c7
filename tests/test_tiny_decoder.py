"""The tiny decoder, against TAEHV's layout written out one frame at a time."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import conv2d, interpolate, pixel_shuffle, relu

import fvtrain
from fvtrain import UsageError
from helpers import build, flags, train
from shallow import one_block
from tiny_pipeline import save_decoder

RECIPE = one_block("self_forcing_dmd")


def by_frame(path, latents):
    """Latents [F, C, H, W] to pixels [F, 3, H, W]."""
    weights = {name: tensor.double() for name, tensor in load_file(path).items()}

    def convolve(name, x):
        weight, bias = weights[f"decoder.{name}.weight"], weights.get(f"decoder.{name}.bias")
        return conv2d(x, weight, bias, padding=weight.shape[2] // 2)

    frames = [relu(convolve(1, 3 * torch.tanh(x[None].double() / 3))) for x in latents]
    for first in (3, 9, 15):
        for block in range(first, first + 3):
            earlier, made = [0 * frames[0], *frames[:-1]], []
            for x, before in zip(frames, earlier, strict=True):
                y = relu(convolve(f"{block}.conv.0", torch.cat([x, before], 1)))
                made.append(
                    relu(x + convolve(f"{block}.conv.4", relu(convolve(f"{block}.conv.2", y))))
                )
            frames = made
        grown = [convolve(f"{first + 4}.conv", interpolate(x, scale_factor=2)) for x in frames]
        frames = [convolve(first + 5, x) for pair in grown for x in pair.chunk(2, 1)[first == 3 :]]
    pixels = torch.cat([convolve(22, relu(x)) for x in frames[3:]])
    return pixel_shuffle(pixels, int((pixels.shape[1] // 3) ** 0.5)).clamp(0, 1) * 2 - 1


def on(pipeline, side=16):
    model = f"plugins.wan={{model='{pipeline}', frames=13, height={side}, width={side}}}"
    return ["plugins.nano.enabled=false", model, "plugins.wan.roles.student.weights=false"]


@pytest.mark.parametrize("patch", [1, 2])
def test_streamed_it_equals_one_call_and_the_oracle(pipeline, image_pipeline, patch):
    folder, file = (
        pipeline if patch == 1 else image_pipeline("replacing"),
        save_decoder(patch=patch),
    )
    model = fvtrain.load(RECIPE, overrides=on(folder, 16 * patch), decoder=file)
    prompts = ["a cat", "a dog"]
    latents = model.generate(prompts, frames=21, latents=True)
    first, second = (model.stream(prompts, frames=21, seed=seed) for seed in (0, 1))
    streamed = torch.cat([chunk for chunk, _ in zip(first, second, strict=True)], dim=1)
    whole = model._tiny.decoder()(latents.transpose(1, 2)).transpose(1, 2)
    assert streamed.shape == (2, 21, 3, 16 * patch, 16 * patch)
    assert torch.allclose(streamed, whole, atol=1e-5)
    assert torch.equal(streamed, model.generate(prompts, frames=21))
    for video, own in zip(streamed, latents, strict=True):
        assert torch.allclose(video.double(), by_frame(file, own), atol=1e-4)
    assert streamed.std() > 0.02 and (streamed.abs() < 1).float().mean() > 0.9


def test_lightx2vs_file_gets_raw_latents(pipeline):
    file = save_decoder("lighttaew2_1.safetensors")
    model, latents = (
        fvtrain.load(RECIPE, overrides=on(pipeline), decoder=file),
        torch.randn(2, 4, 2, 2),
    )
    mean, deviation = torch.tensor([[0.1, -0.2, 0.3, 0.0], [0.5, 1.5, 0.8, 2.0]])[..., None, None]
    expected = by_frame(file, latents * deviation + mean)
    assert torch.allclose(model.decode(latents).double(), expected, atol=1e-4)


def test_validation_and_sample_use_it_and_a_speed_names_it(pipeline, cli, videos, features):
    file, prompts = save_decoder(), "plugins.validation={enabled=true, prompts=['a cat', 'a dog']}"
    settings = [*on(pipeline), prompts, f"plugins.validation.decoder={file}"]
    train(RECIPE, "run", *settings, "plugins.validation.seeds=[0]", "run.steps=1")
    latents = fvtrain.load("run").generate("a cat", latents=True)
    assert torch.allclose(videos[2].transpose(0, 1).double(), by_frame(file, latents), atol=1e-4)
    sample = ["sample", "run", "--prompt", "a cat", "--frames", 21, "--output", "out"]
    assert "21 frames, with taew.safetensors: " in cli(*sample, "--decoder", file).err
    assert "21 frames, with the model's own decoder: " in cli(*sample).err
    with pytest.raises(UsageError, match=r"decoder: cannot go with plugins\.scores"):
        build(RECIPE, *settings, *features)


def test_a_decoder_for_other_latents_is_refused(pipeline, cli):
    sample = ["sample", RECIPE, "--prompt", "a cat", "--output", "out", "--decoder"]
    file = save_decoder(channels=16)
    assert "cannot stand in for a VAE" in cli(*sample, file, status=2).err
    refusal = cli(*sample, file, *flags(on(pipeline)), status=2).err
    assert "is no tiny decoder for 4 latent channels" in refusal and "[256, 16, 3, 3]" in refusal
    assert (
        "gone.safetensors" in cli(*sample, "gone.safetensors", *flags(on(pipeline)), status=2).err
    )
